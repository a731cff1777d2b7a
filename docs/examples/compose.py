"""A Serve application that calls a running one, named `epd`, by its handle: python compose.py"""

import os

import ray
from ray import serve

from ray_epd.app import connect


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Poet:
    def __init__(self):
        self.epd = connect(serve.get_app_handle("epd"))

    async def write(self, topic):
        answer = await self.epd.achat(f"Write one line of verse about {topic}.", max_tokens=24)
        return answer.id, answer.text


ray.init(os.environ["RAY_ADDRESS"])  # `epd serve` prints what to export
poet = serve.run(Poet.bind(), name="poet", route_prefix=None)
try:
    print(*poet.write.remote("the sea").result())
finally:
    serve.delete("poet")
