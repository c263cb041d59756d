"""What a client or a Prometheus sees of a running frontend or worker."""

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families


def client(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=180)


def _samples(url, name, timeout=5):
    # It is plain HTTP, and loading the certificates would take longer than the call.
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", timeout=timeout, verify=False).text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def samples(url, name):
    """The metric's values by worker, or under None if it has no such label."""
    return {sample.labels.get("worker"): sample.value for sample in _samples(url, name)}


def total(url, name, timeout=5):
    return sum(sample.value for sample in _samples(url, name, timeout))


def decoded_handoffs(url):
    return sum(each.value for each in _samples(url, "warmroute_handoffs_total") if each.labels["outcome"] == "decoded")


def user(text):
    return {"role": "user", "content": text}


def stream_chat(url, model, messages, key="none", **options):
    """The text, the usage and the worker of a streamed answer."""
    raw = client(url, key).chat.completions.with_raw_response.create(
        model=model, messages=messages, stream=True, stream_options={"include_usage": True}, **options
    )
    chunks = list(raw.parse())
    text = "".join(chunk.choices[0].delta.content for chunk in chunks[:-1])
    return text, chunks[-1].usage, raw.headers["x-warmroute-worker"]
