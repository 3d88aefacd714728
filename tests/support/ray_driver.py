"""Usage: ray_driver.py ADDRESS CONFIG. Deploys a Serve config, as `serve deploy` would through
the dashboard, and then prints the running replicas' process ids for each line that it reads."""

import json
import sys

import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

# Ray prints notices of its own, such as that a replica has died.
answers, sys.stdout = sys.stdout, sys.stderr
config = ServeDeploySchema.model_validate_json(sys.argv[2])
ray.init(sys.argv[1], log_to_driver=False)
serve.start(http_options={"host": config.http_options.host, "port": config.http_options.port})
client = _get_global_client()
client.deploy_apps(config)
for _ in sys.stdin:
    (application,) = client.get_serve_details()["applications"].values()
    assert application["status"] != "DEPLOY_FAILED", application
    replicas = [r for each in application["deployments"].values() for r in each["replicas"]]
    print(
        json.dumps([r["pid"] for r in replicas if r["state"] == "RUNNING"]),
        file=answers,
        flush=True,
    )
