"""An application's saved states in Ray's key-value store, which Serve uses for its own."""

from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_list, _internal_kv_put

from ray_epd.actors.fleet.ray_calls import ask_ray
from ray_epd.configs import digests

_NAMESPACE = "ray_epd"


class RayRevisions:
    """`Revisions` in `actors/control/store.py` says what each method promises."""

    def __init__(self, application: str) -> None:
        self._prefix = f"{digests.digest(application)}/"  # since one name may begin with another

    async def numbers(self) -> list[int]:
        keys = await ask_ray(lambda: _internal_kv_list(self._prefix, namespace=_NAMESPACE))
        return [int(key.rpartition(b"/")[2]) for key in keys]

    async def get(self, number: int) -> bytes | None:
        value: bytes | None = await ask_ray(lambda: _internal_kv_get(self._key(number), namespace=_NAMESPACE))
        return value

    async def create(self, number: int, value: bytes) -> bool:
        return not await ask_ray(lambda: _internal_kv_put(self._key(number), value, False, namespace=_NAMESPACE))

    async def delete(self, number: int) -> None:
        await ask_ray(lambda: _internal_kv_del(self._key(number), namespace=_NAMESPACE))

    def _key(self, number: int) -> str:
        return f"{self._prefix}{number}"
