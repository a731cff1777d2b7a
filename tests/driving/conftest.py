"""One application for all tests here: a tiny Qwen-VL with two prefill workers, two proxies, a key and OTLP tracing."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from ray_epd.app import connect
from ray_epd.app.client.local_cluster import HOST
from tests.support.checkpoints import checkpoint
from tests.support.sabotage import ENGINE
from tests.support.servers import CPU_FLAGS, Cluster

KEY = "sk-driving"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [span for r in request.resource_spans for scope in r.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="package")
def collector():
    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector := Collector(), server)
    collector.address = f"{HOST}:{server.add_insecure_port(f'{HOST}:0')}"
    server.start()
    yield collector
    server.stop(None)


@pytest.fixture(scope="package")
def cluster(request):
    with Cluster(session=request.session) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def split(cluster, collector):
    engine, two = CPU_FLAGS | ENGINE | {"otlp_traces_endpoint": collector.address}, {"replicas": 2}
    with cluster.split(checkpoint("qwen_vl"), {"VLLM_API_KEY": KEY}, engine=engine, prefill=two, proxy=two) as split:
        yield split


@pytest.fixture
def epd(split):
    yield connect(split.url, api_key=KEY)
    split.wait_until_idle(timeout=10)
