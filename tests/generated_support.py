"""A study of the toy model, whose arms are scripted servers."""

from contextlib import ExitStack, contextmanager

from scripted_server import ScriptedServer
from support import read
from toy_model import write_tokenizer

PROTOCOL = """
format = 1
title = "Generated text"
tokenizer = "tokenizer"
sources.tokenizer = {{ kind = "local", path = "tokenizer" }}
arms.exact = {{ engine = "toy-model" }}
{arms}
tasks.prompts = {{ file = "stage0/varied/prompts.toml" }}
{comparisons}

[generated]
teacher = "exact"
arms = {names}
tasks = ["prompts"]
{panel}
"""


@contextmanager
def generated_study(ec, panel="prompts = 24\nmax_tokens = 48", **scripts):
    """The first arm is the baseline of the others. Gives the servers by arm."""
    with ExitStack() as stack:
        servers = {name: stack.enter_context(ScriptedServer(script)) for name, script in scripts.items()}
        first, *others = servers
        folder = ec.folder / "study"
        write_tokenizer(folder / "tokenizer")
        compared = [
            f'{{ baseline = "{first}", candidate = "{name}", measures = ["gen.regret", "gen.blunders"] }}'
            for name in others
        ]
        text = PROTOCOL.format(
            arms="\n".join(f'arms.{name} = {{ engine = "url" }}' for name in servers),
            comparisons=f"comparisons = [{', '.join(compared)}]",
            names=list(servers),
            panel=panel,
        )
        (folder / "protocol.toml").write_text(text)
        (folder / "ec.toml").write_text(
            "[urls]\n" + "".join(f'{name} = "{one.url}"\n' for name, one in servers.items())
        )
        yield servers


def gate_checks(ec, *flags, status=None):
    checks = ec("gate", "--json", *flags, status=status).json["checks"]
    return {(check["candidate"], check["measure"]): check for check in checks}


def statuses(checks):
    return {key: check["status"] for key, check in checks.items()}


def findings(ec):
    return {finding["id"]: finding["text"] for finding in read(ec.run / "findings.json")["findings"]}


def scores_of(ec, arm):
    return {score["key"]: score for score in read(ec.run / "gen/scores.json")["results"] if score["arm"] == arm}
