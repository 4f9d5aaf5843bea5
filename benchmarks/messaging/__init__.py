"""The ucxx drop-in beside the real ucxx."""
