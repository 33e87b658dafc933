"""The access log, request ids, traces, and the metrics that dashboards and gateways read."""

import http.server
import queue
import re
import threading

import grpc
import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from meshserve import Client
from tests.scripted_server import PROGRAM
from tests.servers import Server, fetch
from tests.waiting import wait_for

# Those of vLLM's Grafana dashboards.
PANELS = """
    e2e_request_latency_seconds_bucket generation_tokens_total inter_token_latency_seconds_bucket
    iteration_tokens_total_count kv_cache_usage_perc num_requests_running num_requests_waiting prompt_tokens_total
    request_decode_time_seconds_sum request_generation_tokens_bucket request_max_num_generation_tokens_sum
    request_prefill_time_seconds_sum request_prompt_tokens_bucket request_queue_time_seconds_sum request_success_total
    request_time_per_output_token_seconds_bucket time_to_first_token_seconds_bucket cache_config_info
"""


def complete(server, request_id, prompt="[[Hi]]"):
    create = server.api.completions.with_raw_response.create
    return create(model="tiny", prompt=prompt, extra_headers={"X-Request-Id": request_id})


def test_a_requests_id_is_in_its_response_and_its_line(scripted):
    response = complete(scripted, "mine-1")
    assert (response.headers["x-request-id"], response.parse().id) == ("mine-1", "cmpl-mine-1")
    assert re.fullmatch("[0-9a-f]{32}", complete(scripted, "not one word").headers["x-request-id"])
    with pytest.raises(openai.BadRequestError) as raised:
        complete(scripted, "mine-2", prompt="")
    assert raised.value.request_id == "mine-2"
    for line in (r"'POST /v1/completions' 200 in \d+ ms, id mine-1", r"' 400 in \d+ ms, id mine-2"):
        wait_for(lambda line=line: re.search(line, scripted.log))


def test_refusals_are_logged_with_their_paths_as_text(scripted):
    assert fetch(f"{scripted.url}/a%0AERROR?key=hidden")[0] == 401
    with Client(scripted.address) as stranger, pytest.raises(grpc.RpcError):
        stranger.generate("a")
    with pytest.raises(ValueError, match="priority is not supported unless scheduling_policy is priority"):
        scripted.client.generate("a", priority=1)
    for line in ("'GET /a\\nERROR' 401", "/Generate' UNAUTHENTICATED", "'gRPC Generate' INVALID_ARGUMENT"):
        wait_for(lambda line=line: line in scripted.log)
    assert "hidden" not in scripted.log


def test_every_panel_has_its_metric(scripted):
    complete(scripted, "any")
    fetch(f"{scripted.url}/no/such/route")
    text = fetch(f"{scripted.url}/metrics")[1]
    assert [name for name in PANELS.split() if f"\nvllm:{name}{{" not in text] == []
    assert 'http_requests_total{handler="/v1/completions",method="POST",status="2xx"}' in text
    assert 'http_requests_total{handler="none",method="GET",status="4xx"}' in text
    assert re.search(r'vllm:cache_config_info{block_size="16",.*num_gpu_blocks="2048"', text)


def test_a_span_joins_the_clients_trace_and_is_sent_before_the_server_stops(scripted_model):
    exports = queue.SimpleQueue()

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            exports.put(ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        flags = "--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}/v1/traces"
        env = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
        with Server(scripted_model, *flags, "--scheduling-policy", "priority", program=PROGRAM, env=env) as server:
            wait_for(lambda: "Ready:" in server.log)
            with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as api:
                headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
                reply = api.completions.create(
                    model="", prompt="[[Hi]]", extra_headers=headers, extra_body={"priority": -2}
                )
            server.process.terminate()
            assert server.wait_for_exit() == 0
    (span,) = exports.get_nowait().resource_spans[0].scope_spans[0].spans
    attributes = {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("llm_request", "ab" * 16, "cd" * 8)
    assert attributes["gen_ai.request.id"] == reply.id
    assert attributes["gen_ai.usage.completion_tokens"] == reply.usage.completion_tokens
    assert 0 < attributes["gen_ai.latency.time_to_first_token"] < attributes["gen_ai.latency.e2e"]


@pytest.mark.parametrize("route", ["/sleep", "/reset_prefix_cache", "/v1/load_lora_adapter"])
def test_routes_that_change_the_server_are_off_by_default(server, route):
    assert fetch(server.url + route, {})[0] == 404
