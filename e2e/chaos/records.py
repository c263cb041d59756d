"""What the logs of all the rig's processes say about a run."""

from collections import Counter

from e2e.chaos.apis import PROMPT_MARK

_OF_FRONTENDS, _OF_GATEWAYS = "warmroute.requests", "warmroute.usage"


def exercised(log):
    """Counts the answers that have used each feature, so that a run which misses one can be told."""
    counts = Counter({"streams moved": sum(entry.get("streams", 0) for entry in log)})
    for record in log:
        if record.get("logger") == _OF_FRONTENDS and record["status"] == 200:
            counts[f"{record['route']} through a gateway"] += "team" in record
            counts["on an adapter"] += "adapter" in record
            counts["from host memory"] += "host_tokens" in record
            counts["from the volume"] += "storage_tokens" in record
    return +counts


def tokens_of_team(log):
    """Returns the frontends' count and the gateways'."""
    records = [entry for entry in log if entry.get("team")]
    # A frontend's record has the prompt's tokens also of a request that left before it had a worker.
    at_frontends = [each for each in records if each.get("logger") == _OF_FRONTENDS and each.get("workers")]
    at_gateways = [each for each in records if each.get("logger") == _OF_GATEWAYS]
    return tuple(
        sum(each.get("prompt_tokens", 0) + each.get("output_tokens", 0) for each in side)
        for side in (at_frontends, at_gateways)
    )


def broken_lines(log):
    return [entry for entry in log if "traceback" in entry or PROMPT_MARK in str(entry)]
