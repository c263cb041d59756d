"""For vLLM's --worker-cls. Its scheduler and cache manager are real, but no layer is run and each token is made up.

Mamba's kernels need Triton, which a CPU build lacks.
"""

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker


class Modelless(CPUWorker):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._prompt_tokens = {}

    def execute_model(self, step):
        self._prompt_tokens |= {new.req_id: len(new.prompt_token_ids) for new in step.scheduled_new_reqs}
        cached = step.scheduled_cached_reqs
        computed = {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        computed |= dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        ends = {request: computed[request] + tokens for request, tokens in step.num_scheduled_tokens.items()}
        sampled = [[100 + end] if end >= self._prompt_tokens[request] else [] for request, end in ends.items()]
        self._output = ModelRunnerOutput(req_ids=list(ends), sampled_token_ids=sampled)
        return None if ends else self._output

    def sample_tokens(self, grammar_output):
        return self._output
