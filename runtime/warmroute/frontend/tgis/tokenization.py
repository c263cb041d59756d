"""The answer to Tokenize."""

from warmroute.frontend.prompts import MAX_TOKENIZED_CHARS, PromptEncoder
from warmroute.frontend.tgis.messages import BatchedTokenizeResponse, Message
from warmroute.protocol.errors import RequestError
from warmroute.text.offsets import token_offsets


def tokenize(request: Message, encoder: PromptEncoder) -> Message:
    texts = [each.text for each in request.requests]
    if (chars := sum(map(len, texts))) > MAX_TOKENIZED_CHARS:
        message = f"requests has {chars} characters of text: at most {MAX_TOKENIZED_CHARS} are tokenized at once"
        raise RequestError(message, param="requests")
    # With 0 this keeps them all.
    kept = slice(-request.truncate_input_tokens, None)
    batch = BatchedTokenizeResponse()
    for text in texts:
        token_ids = encoder.encode_any(text, add_special_tokens=True, param="text")
        response = batch.responses.add(token_count=len(token_ids[kept]))
        if request.return_tokens:
            response.tokens.extend(encoder.tokenizer.piece(token_id) for token_id in token_ids[kept])
        if request.return_offsets:
            for start, end in token_offsets(encoder.tokenizer, text, token_ids)[kept]:
                response.offsets.add(start=start, end=end)
    return batch
