"""The requests for embeddings, reranking and scores. The docstrings are published on the OpenAPI page."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, StrictInt, model_validator

from warmroute.frontend.apis.bodies import Count, Lenient, List
from warmroute.frontend.apis.openai.generation import Body
from warmroute.frontend.preprocess.pooling import PoolingInput
from warmroute.frontend.settings import MAX_CHOICES_BYTES, MAX_POOLED_INPUTS
from warmroute.protocol.errors import RequestError
from warmroute.protocol.pooling import PoolingOptions, PoolingTask

_Limit = Annotated[Count, Field(ge=0)]
_NO_PREFIX = "put the model's prefix for queries or documents before each text"
# The fields of other servers, and of older releases of vLLM, that would change the answer. Each has the values that ask
# for nothing, and the remedy.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    **dict.fromkeys(("normalize", "normalized", "activation"), ((), "use use_activation")),
    **dict.fromkeys(("input_type", "task", "prompt", "prompt_name", "instruction"), (("",), _NO_PREFIX)),
    **dict.fromkeys(("embedding_type", "output_dtype"), (("float",), "use encoding_format and embed_dtype")),
    **dict.fromkeys(("truncate", "truncation"), ((False, "NONE"), "use truncate_prompt_tokens")),
    "raw_scores": ((False,), "use use_activation"),
    "late_chunking": ((False,), "leave it out"),
    "messages": ((), "send text or token ids in input"),
    "output_dimension": ((), "use dimensions"),
    "top_k": ((), "use top_n"),
    "rank_fields": ((["text"], []), "send each document as one text"),
}


class PoolingBody(Body):
    """What the requests for embeddings and for scores share."""

    truncate_prompt_tokens: Annotated[Count, Field(ge=-1)] | None = None
    """Cuts each input to so many tokens, or with -1 to the context. Without it, one that is too long is refused."""
    truncation_side: Literal["left", "right"] | None = None
    """The side that is cut off. By default it is the tokenizer's, which is nearly always the right."""
    add_special_tokens: bool | None = None
    padding: Literal["max_length", "do_not_pad"] | None = None
    use_activation: bool | None = None
    """Whether to normalize a vector, or to put a score through the model's activation. By default as the model says."""
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    """A lower one goes first."""
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    request_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        for name, (harmless, remedy) in _UNSUPPORTED.items():
            if isinstance(fields, dict) and name not in cls.model_fields and fields.get(name) not in (None, *harmless):
                raise RequestError(f"{name} is not supported: {remedy}", param=name)
        return fields

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        body = super().from_fields(fields)
        if body.truncate_prompt_tokens == 0:
            message = "truncate_prompt_tokens is 0, which leaves nothing: give a length, or -1 for the context's"
            raise RequestError(message, param="truncate_prompt_tokens")
        return body

    def _input(
        self, task: PoolingTask, inputs: list[Any], query: str | list[str] | None, param: str, **options: Any
    ) -> PoolingInput:
        if not 0 < len(inputs) <= MAX_POOLED_INPUTS:
            message = f"{param} has {len(inputs)} entries: one request can have from 1 to {MAX_POOLED_INPUTS}"
            raise RequestError(message, param=param)
        if [] in inputs:
            raise RequestError(f"{param}[{inputs.index([])}] is empty: give at least one token", param=param)
        shared = {name: getattr(self, name) for name in PoolingOptions.__struct_fields__ if name in _SHARED_FIELDS}
        return PoolingInput(
            task, inputs, query, PoolingOptions(**shared, **options), param, self.priority, self.cache_salt
        )


_SHARED_FIELDS = PoolingBody.model_fields.keys()


class EmbeddingBody(PoolingBody):
    """Texts or token ids to embed."""

    input: str | List[str] | List[StrictInt] | List[List[StrictInt]]
    dimensions: Annotated[Count, Field(gt=0)] | None = None
    """Shortens the vectors of a model that was trained for that."""
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    """The type of the numbers in base64."""
    endianness: Literal["native", "little", "big"] = "native"

    def to_input(self) -> PoolingInput:
        given = self.input
        inputs = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
        return self._input("embed", inputs, None, "input", dimensions=self.dimensions)


class Document(Lenient):
    """A document as Cohere's and Jina's clients can send it."""

    text: str

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.keys() & {"content", "image"}:
            raise RequestError("a document with images or parts is not supported: send its text", param="documents")
        return fields


class ScoringBody(PoolingBody):
    """What the requests to rerank and to score share."""

    max_tokens_per_query: _Limit = 0
    max_tokens_per_doc: _Limit = 0
    instruction: str | None = None
    """For a reranker whose template takes one."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def _scoring(self, query: str | list[str], documents: list[str], param: str) -> PoolingInput:
        variables = ({"instruction": self.instruction} if self.instruction else {}) | self.chat_template_kwargs
        for_template = json.dumps(variables) if variables else None
        # Every pair has its own copy of these.
        repeated_chars = len(for_template or "") + (len(query) if isinstance(query, str) else 0)
        if repeated_chars * len(documents) > MAX_CHOICES_BYTES:
            message = f"the query for {len(documents)} documents takes over {MAX_CHOICES_BYTES} bytes: shorten it"
            raise RequestError(message, param="query")
        limits = {"max_tokens_per_query": self.max_tokens_per_query, "max_tokens_per_doc": self.max_tokens_per_doc}
        return self._input("score", documents, query, param, chat_template_kwargs=for_template, **limits)


class RerankBody(ScoringBody):
    """Documents to order by how well they answer a query."""

    query: str
    documents: str | List[str | Document]
    top_n: _Limit = 0
    """How many to return. 0 is all."""
    return_documents: bool = True

    @property
    def texts(self) -> list[str]:
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        return [each if isinstance(each, str) else each.text for each in documents]

    def to_input(self) -> PoolingInput:
        return self._scoring(self.query, self.texts, "documents")


class ScoreBody(ScoringBody):
    """Pairs of texts to score: one query with many documents, or as many queries as documents."""

    queries: str | List[str] = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    """It can also be called text_1 or data_1."""
    documents: str | List[str] = Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))
    """It can also be called text_2, data_2 or items."""

    def to_input(self) -> PoolingInput:
        queries, documents = ([each] if isinstance(each, str) else each for each in (self.queries, self.documents))
        if len(queries) not in (1, len(documents)):
            message = (
                f"there are {len(queries)} queries and {len(documents)} documents: send one query, or one for each"
            )
            raise RequestError(message, param="queries")
        return self._scoring(queries[0] if len(queries) == 1 else queries, documents, "documents")
