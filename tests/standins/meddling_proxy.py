"""Scripts that stand between ec and a real llama-server, and take away or spoil something."""

import json
import random

import requests


def _post(url, body):
    reply = requests.post(url, json=body, timeout=600)
    reply.raise_for_status()
    return reply


def _events(upstream, body):
    lines = _post(f"{upstream}/v1/chat/completions", body).content.split(b"\n")
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def ignoring(upstream, *fields):
    """As a server that takes these fields in silence."""

    def script(call):
        for event in _events(upstream, {name: value for name, value in call.body.items() if name not in fields}):
            call.event(event)
        call.raw(b"data: [DONE]\n\n")

    return script


def opaque(upstream, change=dict, *, garbles_under_load=False):
    """Streams the replies, with nothing that says whose they are. `change` gives the request that is passed on."""
    running = set()

    def script(call):
        running.add(call)
        with requests.post(
            f"{upstream}/v1/chat/completions", json=change(call.body), stream=True, timeout=600
        ) as reply:
            for line in (line for line in reply.iter_lines(None) if line.startswith(b"data: {")):
                event = json.loads(line[6:])
                for choice in event["choices"] if garbles_under_load and len(running) > 1 else ():
                    if choice["delta"].get("content"):
                        choice |= {"delta": {"content": "!"}, "logprobs": None}
                call.event({name: event[name] for name in ("choices", "usage") if name in event})
        running.discard(call)
        call.raw(b"data: [DONE]\n\n")

    return script


def text_alone(upstream):
    """No log-probs, and no chunks that would give the tokens away."""

    def script(call):
        body = {name: value for name, value in call.body.items() if "logprobs" not in name}
        events = _events(upstream, body | {"cache_prompt": False})
        choices = [choice for event in events for choice in event["choices"]]
        call.delta(content="".join(choice["delta"].get("content") or "" for choice in choices))
        call.finish_reply(choices[-1]["finish_reason"], **events[-1]["usage"])

    return script


def accepting_wrong_drafts(upstream, share):
    """This share of the tokens is the model's second choice, and the reply goes on from it."""

    def script(call):
        text = _post(f"{upstream}/apply-template", {"messages": call.body["messages"]}).json()["prompt"]
        prompt = _post(f"{upstream}/tokenize", {"content": text, "parse_special": True}).json()["tokens"]
        chance, limit, sent, is_over = random.Random(text), call.body["max_tokens"], [], False
        wrong = [place + 1 for place in range(limit) if chance.random() < share]
        for end in sorted({*wrong, limit}):
            body = {"prompt": prompt + sent, "n_predict": end - len(sent), "temperature": 0, "n_probs": 2}
            reply = _post(f"{upstream}/completion", body | {"cache_prompt": bool(sent)}).json()
            entries, is_over = reply["completion_probabilities"], reply["stop_type"] == "eos"
            if end in wrong and not is_over:
                entries[-1] = entries[-1]["top_logprobs"][1]
            sent += [entry["id"] for entry in entries]
            call.delta(content="".join(entry["token"] for entry in entries))
            if is_over:
                break
        call.finish_reply("stop" if is_over else "length", prompt_tokens=len(prompt), completion_tokens=len(sent))

    return script
