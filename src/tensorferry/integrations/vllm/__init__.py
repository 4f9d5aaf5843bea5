"""tensorferry in vLLM: the load format and the weight-transfer backend "tensorferry".

vLLM finds both by entry point. The backend's other half is in the module ``trainer``.
"""

from tensorferry._engine.log import logger

__all__ = ["NAME", "register"]

NAME = "tensorferry"

_registered = False


def register() -> None:
    """Every vLLM process calls this as it starts. Repeats are harmless."""
    global _registered
    if _registered:
        return
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import register_model_loader

        from tensorferry.integrations.vllm._loader import FerryModelLoader
    except ImportError as error:
        # An error here would also stop the servers that make no use of tensorferry.
        logger.warning("tensorferry's plug-ins are off, since this vLLM is unlike 0.33: %s", error)
        return
    register_model_loader(NAME)(FerryModelLoader)
    WeightTransferEngineFactory.register_engine(NAME, f"{__name__}._worker", "FerryWorkerEngine")
    _registered = True
