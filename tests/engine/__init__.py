"""The parts of the engine that do not depend on the transport."""
