"""Valid bodies for each route, which between them use nearly every field."""

from runtime_tests.support.chats import CHATS, HELLO, TOOLS, say

SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": [1, "b"]}}}
IMAGE = "data:image/png;base64,AAAA"
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "repetition_penalty": 1.1}
SHARED = [
    SAMPLING | {"stream": True, "min_tokens": 1, "ignore_eos": True},
    {"model": "m", "priority": 1, "cache_salt": "salt", "presence_penalty": 1, "frequency_penalty": 1},
]
OPENAI = [
    *SHARED,
    {"n": 2, "stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    {"logit_bias": {"5": 1}, "allowed_token_ids": [5, 6], "bad_words": ["no"], "stop_token_ids": [7]},
    {"stop": ["a"], "include_stop_str_in_output": True, "skip_special_tokens": False, "request_id": "id"},
    {"echo": True, "prompt_logprobs": 1, "return_token_ids": True, "return_tokens_as_token_ids": True},
    {"truncate_prompt_tokens": 3, "truncation_side": "right", "thinking_token_budget": 1},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}},
    {"structured_outputs": {"json": '{"type": "array", "items": {"type": "integer"}, "minItems": 1}'}},
    {"structured_outputs": {"regex": "[a-c]{2}"}},
    {"structured_outputs": {"structural_tag": '{"type": "structural_tag", "format": {"type": "any_text"}}'}},
    {"guided_choice": ["a", "b"]},
    {"guided_grammar": 'root ::= "a"'},
]
CHAT = [
    *CHATS.values(),
    *({"messages": [HELLO], **fields} for fields in OPENAI),
    {"messages": [HELLO], "logprobs": True, "top_logprobs": 2, "max_completion_tokens": 2},
    {"messages": [HELLO], "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "stream": True},
    {"messages": [HELLO], "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "time"}}},
    {
        "messages": [
            HELLO,
            say("assistant", None, function_call={"name": "a", "arguments": "{}"}),
            say("function", ""),
        ],
        "functions": [{"name": "a"}],
        "function_call": {"name": "a"},
    },
    {"messages": [say("user", [{"type": "image_url", "image_url": {"url": IMAGE}}])]},
]
COMPLETIONS = [
    *({"prompt": "Hello", **fields} for fields in OPENAI),
    *({"prompt": prompt, "logprobs": 1, "echo": True} for prompt in ("Hello", [5, 6], ["a", "b"], [[5], [6, 7]])),
]
_FUNCTION = {"type": "function", "name": "a", "parameters": SCHEMA, "strict": True}
_CUSTOM = {"type": "custom", "name": "b", "format": {"type": "grammar", "syntax": "lark", "definition": "a"}}
_NAMESPACE = {"type": "namespace", "name": "n", "tools": [_FUNCTION]}
_OFFERED = [_FUNCTION, _CUSTOM, _NAMESPACE, {"type": "tool_search", "execution": "client"}, {"type": "web_search"}]
_ITEMS = [
    [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]}, HELLO],
    [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}], "encrypted_content": "a"}, HELLO],
    [
        {"type": "function_call", "call_id": "c", "name": "a", "namespace": "n", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "a"}]},
    ],
    [
        {"type": "custom_tool_call", "call_id": "c", "name": "b", "input": "a"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "a"},
    ],
    [
        {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "a"}},
        {"type": "tool_search_output", "call_id": "c", "tools": [_NAMESPACE]},
    ],
    [{"type": "additional_tools", "tools": [_CUSTOM]}],
    [say("user", [{"type": "input_image", "image_url": IMAGE}, {"type": "refusal", "refusal": "a"}])],
]
_CHOICES = [
    "required",
    {"type": "custom", "name": "b"},
    {"type": "function", "name": "a", "namespace": "n"},
    {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "n"}, _CUSTOM]},
]
RESPONSES = [
    *({"input": "Hello", **fields} for fields in SHARED),
    *({"input": [HELLO, *items], "instructions": "Be brief."} for items in _ITEMS),
    *({"input": "Hello", "tools": _OFFERED, "tool_choice": choice, "stream": True} for choice in _CHOICES),
    {"input": "Hello", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "reasoning": {"effort": "low"}},
    {"input": "Hello", "metadata": {"a": "b"}, "include": ["a"], "stop": "a", "store": False, "user": "kim"},
]
_TEXT = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
_BLOCKS = [
    _TEXT,
    {"type": "document", "title": "a", "source": {"type": "text", "media_type": "text/plain", "data": "a"}},
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    {"type": "tool_reference", "tool_name": "a"},
]
_USE = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "c", "name": "a", "input": {"a": 1}}]
_TOOL = {"tools": [{"name": "a", "input_schema": SCHEMA, "strict": True, "defer_loading": False}]}
MESSAGES = [
    *({"messages": [HELLO], **fields} for fields in SHARED),
    *({"messages": [say("user", [block])], "system": [_TEXT]} for block in _BLOCKS),
    *(
        {
            "messages": [
                HELLO,
                say("assistant", _USE),
                say("user", [{"type": "tool_result", "tool_use_id": "c", "is_error": True, "content": [block]}]),
            ],
            **_TOOL,
        }
        for block in _BLOCKS
    ),
    {"messages": [HELLO, say("assistant", "Well")], "system": "Be brief.", "stop_sequences": ["a"]},
    {"messages": [HELLO], "tool_choice": {"type": "tool", "name": "a"}, "stream": True, **_TOOL},
    {"messages": [HELLO], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}, **_TOOL},
    {"messages": [HELLO], "thinking": {"type": "enabled", "budget_tokens": 1}, "chat_template_kwargs": {"a": 1}},
    {"messages": [HELLO], "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}},
]

GENERATING = {
    "/v1/chat/completions": [{"max_tokens": 3, **body} for body in CHAT],
    "/v1/completions": [{"max_tokens": 3, **body} for body in COMPLETIONS],
    "/v1/responses": [{"max_output_tokens": 3, **body} for body in RESPONSES],
    "/v1/messages": [{"max_tokens": 3, **body} for body in MESSAGES],
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": [*CHATS.values(), *[{"prompt": "Hello", "add_special_tokens": True, "return_token_strs": True}] * 5],
    "/detokenize": [{"model": "m", "tokens": [5, 6]}],
}
_CUT = {"truncate_prompt_tokens": 4, "truncation_side": "left", "use_activation": True, "padding": "do_not_pad"}
_LIMITS = {"max_tokens_per_query": 2, "max_tokens_per_doc": 2, "instruction": "a", "chat_template_kwargs": {"a": 1}}
POOLING = {
    "/v1/embeddings": [
        *({"input": given, "dimensions": 8, **_CUT} for given in ("Hello", ["a", "b"], [5, 6], [[5], [6, 7]])),
        {"input": "Hello", "encoding_format": "base64", "embed_dtype": "float16", "endianness": "big", **SHARED[1]},
    ],
    "/v1/rerank": [
        {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "return_documents": True, **fields}
        for fields in (_CUT, _LIMITS)
    ],
    "/v1/score": [{"queries": ["a", "b"], "documents": ["c", "d"], **_LIMITS}, {"text_1": "a", "text_2": "b", **_CUT}],
}
