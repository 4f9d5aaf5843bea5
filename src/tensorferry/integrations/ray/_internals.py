"""Every name of Ray's that is not public, so that a new version of Ray can break only this module.

Ray is imported inside the functions, because the emulated NPU's hooks load this file while Ray
itself is being imported. For the same hooks, this module imports nothing of tensorferry's.
"""

from collections.abc import Callable, Sequence
from typing import Any

# The process and the cluster


def connection() -> object:
    """An object that is replaced whenever this process connects to Ray or disconnects."""
    from ray._private.worker import global_worker

    return global_worker.node


def actor_is_dead(actor_id: Any) -> bool:
    from ray._private import state

    return bool(state.actors(actor_id.hex()).get("State") == "DEAD")


def put_entry(key: str, value: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, value, overwrite=True)


def get_entry(key: str) -> str | None:
    from ray.experimental.internal_kv import _internal_kv_get

    value = _internal_kv_get(key)
    return value.decode() if value else None


def delete_entry(key: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(key)


# Collectives


def collective_backend(name: str) -> Any:
    """The class that is registered under this name."""
    from ray.util.collective.backend_registry import _global_registry

    return _global_registry.get(name)


def declared_actor_id(group_name: str, rank: int) -> Any:
    """The actor that ``create_collective_group`` named for a rank. ValueError if it named none."""
    import ray

    declaration: Any = ray.get_actor(f"info_{group_name}")
    actors, _, ranks, *_ = ray.get(declaration.get_info.remote())
    return actors[ranks.index(rank)]


# Ray Direct Transport


def transport_manager(name: str) -> object:
    """This process's instance of a registered transport."""
    from ray.experimental.rdt.util import get_tensor_transport_manager

    return get_tensor_transport_manager(name)


def transport_class(name: str) -> Any:
    return _transports()[name].transport_manager_class


def transport_devices(name: str) -> list[str]:
    return list(_transports()[name].devices)


def set_transport_devices(name: str, devices: Sequence[str]) -> None:
    _transports()[name] = _transports()[name]._replace(devices=list(devices))


def drop_result(object_id: str) -> None:
    """Take a result's tensors out of this process's store."""
    _store().pop_object(object_id)


def keep_result(object_id: str, tensors: object) -> None:
    _store().add_object(object_id, tensors, is_primary=True)


def fetch_timeout() -> float:
    """The seconds after which Ray aborts a transfer."""
    from ray._private import ray_constants

    return float(ray_constants.RDT_FETCH_FAIL_TIMEOUT_SECONDS)


def _transports() -> Any:
    from ray.experimental.rdt.util import transport_manager_info

    return transport_manager_info


def _store() -> Any:
    from ray._private.worker import global_worker

    return global_worker.rdt_manager.rdt_store


# The emulated NPU


def npu_patches(count: Callable[[], int]) -> dict[str, Callable[[Any], None]]:
    """What to do to each of Ray's modules after its import, so that Ray finds ``count()`` NPUs.

    Ray's detection is changed, as RAY_OVERRIDE_RESOURCES would overrule ``ray.init``'s arguments.
    """

    def find_npus(module: Any) -> None:
        manager = module.NPUAcceleratorManager
        manager.get_current_node_num_accelerators = staticmethod(count)
        manager.get_current_node_accelerator_type = staticmethod(lambda: "Emulated")

    def find_cpus(module: Any) -> None:
        """An actor that holds an NPU holds a CPU too, and tasks need one beside those."""
        real = module.get_num_cpus
        module.get_num_cpus = lambda *args, **kwargs: max(real(*args, **kwargs), count() + 1)

    return {"ray._private.accelerators.npu": find_npus, "ray._private.utils": find_cpus}
