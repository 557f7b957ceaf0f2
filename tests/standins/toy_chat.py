"""The chat API as the two GPU engines speak it: real token counts, reasoning first, and a prefix cache."""

import random

from scripted_server import WORDS


def chat_script(snapshot, model, reasoning_field, tokens_per_event, max_output_tokens=10**9):
    seen = set()

    def script(call):
        from tokenizers import Tokenizer

        body = call.body
        if body.get("model") != model:
            call.answer(400, {"error": {"message": f"the model is {model}"}})
            return
        tokenizer = Tokenizer.from_file(str(snapshot / "tokenizer.json"))
        prompt = tuple(body.get("prompt") or tokenizer.encode(f"<u>{call.message}<a>").ids)
        tokens, words = min(body["max_tokens"], max_output_tokens), random.Random(body.get("seed"))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": tokens}
        usage["prompt_tokens_details"] = {"cached_tokens": (len(prompt) - 1) * (prompt in seen)}
        seen.add(prompt)
        if not body.get("stream"):
            call.answer(200, {"choices": [{"index": 0, "text": " ash", "finish_reason": "length"}], "usage": usage})
            return
        for index in range(0, tokens, tokens_per_event):
            text = "".join(f" {words.choice(WORDS)}" for _ in range(min(tokens_per_event, tokens - index)))
            call.at(0.01 + 0.002 * index)
            if "prompt" in body:
                call.event({"choices": [{"index": 0, "text": text}]})
            else:
                call.delta(**{reasoning_field if index < tokens // 2 else "content": text})
        call.finish_reply("length", **usage)

    return script
