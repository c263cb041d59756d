"""A worker for Dynamo's frontend, around a `pytok` module. It runs in Dynamo's environment, and prints each hit."""

import asyncio
import importlib
import sys
from contextlib import aclosing

import uvloop
from dynamo import llm
from dynamo.runtime import dynamo_worker

engine = importlib.import_module(sys.argv[1])
INFO = engine.ENGINE_INFO
MODEL = sys.argv[sys.argv.index("--model-path") + 1]


def signed(block_hash):
    return None if block_hash is None else block_hash - 2**63


async def generate(request, context):
    left, is_first = request["stop_conditions"]["max_tokens"], True
    async with aclosing(engine.generate(request)) as outputs:
        async for output in outputs:
            if is_first:
                print(f"cached {output['cached_tokens']}", flush=True)
            left, is_first = left - 1, False
            yield {"token_ids": output["token_ids"]} | ({} if left else {"finish_reason": "length"})


async def publish_events(endpoint):
    publisher = llm.KvEventPublisher(endpoint, kv_block_size=INFO["block_size"], enable_local_indexer=True)
    async for event in engine.kv_events():
        hashes = list(map(signed, event["block_hashes"]))
        if event["type"] == "BlockStored":
            sizes = [event["block_size"]] * len(hashes)
            publisher.publish_stored(event["token_ids"], sizes, hashes, signed(event["parent_block_hash"]))
        else:
            publisher.publish_removed(hashes)


@dynamo_worker()
async def main(runtime):
    endpoint = runtime.endpoint("dynamo.backend.generate")
    config = llm.ModelRuntimeConfig()
    config.total_kv_blocks, config.max_num_seqs = INFO["total_blocks"], INFO["max_running"]
    config.enable_local_indexer = True
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(publish_events(endpoint))
        await llm.register_model(
            *(llm.ModelInput.Tokens, llm.ModelType.Chat | llm.ModelType.Completions, endpoint, MODEL, "m"),
            worker_type=llm.WorkerType.Aggregated,
            kv_cache_block_size=INFO["block_size"],
            runtime_config=config,
        )
        print("registered", flush=True)
        await endpoint.serve_endpoint(generate)


if __name__ == "__main__":
    uvloop.run(main())
