"""A Serve application that is not ours."""

from ray import serve

app = serve.deployment(lambda: "here", name="Other", ray_actor_options={"num_cpus": 0}).bind()
