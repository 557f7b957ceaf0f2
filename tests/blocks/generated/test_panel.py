"""The panel of generated text through the command, on a toy model whose true regret is known."""

import gzip
import json
import signal
from collections import Counter

import numpy as np
import pytest
from generated_support import findings, gate_checks, generated_study, scores_of, statuses
from scipy.special import log_softmax, rel_entr, softmax
from scripted_server import ScriptedServer, rate_limited
from support import edit, read, wait_for
from toy_model import TEMPLATE, ToyChat, logits_after, toy_tokenizer
from verify_support import repair

pytestmark = pytest.mark.thorough

ROUNDING, ROUGH = 0.05, 0.8
FEW = "prompts = 8\nmax_tokens = 16"
OTHER_TEMPLATE = TEMPLATE.replace("<s>Be kind.", "")


def only_chats(script):
    return lambda call: script(call) if "messages" in call.body else call.answer(404, {"error": "no such route"})


def test_regret_and_top_kl_equal_plain_scipy(ec):
    chat = ToyChat(noise=ROUGH)
    with generated_study(ec, FEW, rough=chat) as servers:
        ec("run", "--protocol", "study")
    asked = [call.message for call in servers["rough"].calls[-8:]]
    for number, message in enumerate(asked):
        tokens, regrets, kl = toy_tokenizer().encode(f"<s>Be kind.<u>{message}<a>").ids, [], 0
        for token, own in chat.generate(tuple(tokens), 16):
            exact = log_softmax(logits_after(tokens))
            regrets.append(exact.max() - exact[token])
            cells = [one for one in np.argsort(-own)[:5] if one in np.argsort(-exact)[:20]]
            p, q = softmax(exact)[cells], np.exp(own)[cells]
            kl += rel_entr([*p, 1 - p.sum()], [*q, 1 - q.sum()]).sum()
            tokens.append(token)
        score = scores_of(ec, "rough")[f"alone-p{number}"]
        assert score["known"]["regret"] == pytest.approx(sum(regrets), abs=1e-4)
        assert score["known"]["blunders"] == sum(regret > 1 for regret in regrets)
        assert score["top_kl"] == pytest.approx(kl, abs=1e-4) and kl > 0.1
    assert len(set(asked)) == 8


@pytest.mark.parametrize("gives", ["ids", "log-probs", "chunks", "text"])
def test_a_rough_arm_fails_and_another_rounding_passes_on_any_evidence(ec, gives):
    arms = {"mine": ToyChat(ROUNDING, 1), "same": ToyChat(ROUNDING, 2, gives), "rough": ToyChat(ROUGH, 3, gives)}
    with generated_study(ec, "prompts = 40\nmax_tokens = 48", **arms):
        ec("run", "--protocol", "study")
    assert {score["evidence"] for score in scores_of(ec, "same").values()} == {gives}
    measures = ["gen.regret", "gen.blunders", *["gen.top-kl"] * (gives in ("ids", "log-probs"))]
    expected = {(arm, name): status for arm, status in (("same", "pass"), ("rough", "regression")) for name in measures}
    checks = gate_checks(ec, status=1)
    untried = {(arm, f"path.{path}"): "inconclusive" for arm in ("same", "rough") for path in ("load", "sampling")}
    assert statuses(checks) == expected | untried
    assert ("from the text alone" in checks["same", "gen.regret"]["reason"]) == (gives == "text")
    assert {name.partition(":")[0] for name in findings(ec) if name.startswith("gen-")} <= {"gen-loops"}
    assert "120 replies scored again" in ec("verify", "--deep", "--strict").out


def test_an_exact_arm_has_no_regret_from_text_alone_though_it_splits_its_text_otherwise(ec):
    with generated_study(ec, ids=ToyChat(), text=ToyChat(gives="text")):
        ec("run", "--protocol", "study")
    replies = [json.loads(gzip.decompress(path.read_bytes())) for path in (ec.data / "generated").iterdir()]
    sent = [([entry["id"] for entry in one["logprobs"]], one["content"]) for one in replies if one.get("logprobs")]
    assert sum(ids != toy_tokenizer().encode(text).ids for ids, text in sent) >= 3
    assert [score["from_text"]["regret"] for score in scores_of(ec, "text").values()] == [0] * 24


def test_a_cheaper_explanation_is_named_and_is_no_regression(ec):
    arms = {
        "mine": ToyChat(ROUNDING),
        "template": only_chats(ToyChat(ROUNDING, template=OTHER_TEMPLATE)),
        "hot": ToyChat(ROUNDING, overrides={"temperature": 1.0}),
        "penalty": ToyChat(ROUNDING, penalty=2.0),
        "quiet-penalty": ToyChat(ROUNDING, gives="text", penalty=2.0),
    }
    with generated_study(ec, **arms):
        assert "hot does not honour temperature 0" in ec("run", "--protocol", "study").err
    checks = gate_checks(ec, "--measures", "gen.regret", status=1)
    assert "with one message" in checks.pop(("template", "path.rendering"))["reason"]
    assert set(statuses(checks).values()) == {"inconclusive"}
    reasons = {arm: check["reason"] for (arm, _), check in checks.items()}
    assert "another chat template" in reasons["template"] and "prompt tokens where" in reasons["template"]
    assert "does not honour temperature 0" in reasons["hot"]
    assert "repetition penalty: it passed over" in reasons["penalty"]
    assert "repetition penalty: in" in reasons["quiet-penalty"]
    named = {"gen-template:template", "gen-temperature:hot", "gen-penalty:penalty", "gen-penalty:quiet-penalty"}
    assert findings(ec).keys() >= named
    assert "| template | other template |" in (ec.run / "SUMMARY.md").read_text()


def test_a_template_that_differs_only_with_tools_is_a_note_and_the_verdict_stands(ec):
    other = ToyChat(ROUNDING, template=TEMPLATE.replace("tool.function.description", "tool"))
    with generated_study(ec, "prompts = 32\nmax_tokens = 48", mine=ToyChat(ROUNDING), other=other):
        ec("run", "--protocol", "study")
    text = findings(ec)["gen-awkward-chats:other"]
    assert "with tools it counts" in text and "a tool's result" in text and "system" not in text
    gate_checks(ec, "--measures", "gen.regret", status=0)


def test_another_template_fails_by_itself_and_the_weights_are_judged_through_raw_completions(ec):
    arms = {name: ToyChat(noise, template=OTHER_TEMPLATE) for name, noise in (("fine", ROUNDING), ("rough", ROUGH))}
    with generated_study(ec, "prompts = 32\nmax_tokens = 48", mine=ToyChat(ROUNDING), **arms):
        assert "raw completions" in ec("run", "--protocol", "study").said
    assert statuses(gate_checks(ec, "--measures", "gen.regret", status=1)) == {
        ("fine", "gen.regret"): "pass",
        ("fine", "path.rendering"): "regression",
        ("rough", "gen.regret"): "regression",
        ("rough", "path.rendering"): "regression",
    }
    ec("verify", "--deep", "--strict")


def test_a_wrong_end_token_is_a_loss_and_is_named(ec):
    with generated_study(ec, mine=ToyChat(ROUNDING), early=ToyChat(ROUNDING, ends_at="ba")):
        assert "ends where the model would go on" in ec("run", "--protocol", "study").said
    checks = statuses(gate_checks(ec, status=1))
    scores = [one for one in scores_of(ec, "early").values() if one.get("top_kl")]
    assert any(one["known"]["tokens"] == one["signs"]["tokens"] + 1 for one in scores)
    assert checks["early", "path.stopping"] == checks["early", "gen.regret"] == "regression"
    ec("verify", "--deep", "--strict")


def test_log_probs_that_are_not_raw_are_left_out_and_named(ec):
    arms = {
        "closed": ToyChat(ROUNDING, spoils_logprobs=lambda row, best: row - np.logaddexp.reduce(row[best])),
        "cold": ToyChat(ROUNDING, spoils_logprobs=lambda row, _: log_softmax(row / 0.8)),
        "rough": ToyChat(ROUGH),
    }
    with generated_study(ec, "prompts = 32\nmax_tokens = 48", mine=ToyChat(ROUNDING), **arms):
        ec("run", "--protocol", "study")
    found, checks = findings(ec), statuses(gate_checks(ec))
    assert "renormalised" in found["gen-not-raw:closed"] and "temperature of 0.80" in found["gen-not-raw:cold"]
    assert {arm for (arm, _), status in checks.items() if status == "regression"} == {"rough"}
    assert [arm for arm, measure in checks if measure == "gen.top-kl"] == ["rough"]


def test_each_fault_of_a_sampler_fails_the_gate_under_its_own_name(ec):
    faults = {"hot": {"temperature": 1.0}, "top-k": {"top_k": 8}, "min-p": {"min_p": 0.05}, "no-top-p": {"top_p": 1.0}}
    arms = {name: ToyChat(ROUNDING, overrides=overrides) for name, overrides in faults.items()}
    with generated_study(
        ec, 'prompts = 32\nmax_tokens = 48\nconditions = ["sampling"]', mine=ToyChat(ROUNDING), **arms
    ):
        ec("run", "--protocol", "study")
    checks = gate_checks(ec, "--measures", "temperature,tail,top-p,penalty", status=1)
    assert {key for key, status in statuses(checks).items() if status == "regression"} == {
        ("hot", "gen.temperature"),
        ("top-k", "gen.tail"),
        ("min-p", "gen.tail"),
        ("no-top-p", "gen.top-p"),
    }
    assert "hidden min-p" in findings(ec)["gen-sampler-tail:min-p"]
    assert checks["hot", "gen.temperature"]["figures"]["estimate"] == pytest.approx(1 / 0.7, rel=0.1)
    assert (ec.run / "site/plots/gen-sampler.svg").is_file()
    ec("verify", "--deep", "--strict")


@pytest.mark.parametrize("gives", ["ids", "text"])
def test_wrong_drafts_are_caught_and_not_explained_away(ec, gives):
    arms = {"plain": ToyChat(ROUNDING), "drafts": ToyChat(ROUNDING, gives=gives, wrong_drafts=0.02)}
    with generated_study(ec, "max_tokens = 64", **arms):
        ec("run", "--protocol", "study")
    assert "regression" in statuses(gate_checks(ec, status=1)).values()
    assert ("gen-passed-over:drafts" in findings(ec)) == (gives == "ids")


def test_each_condition_gets_a_verdict_against_alone(ec):
    panel = 'prompts = 32\nmax_tokens = 40\nconditions = ["cache", "load", "long"]\nlong_tokens = 320'
    arms = {name: ToyChat(ROUNDING, noise_when={name: ROUGH}) for name in ("cache", "long")}
    with generated_study(ec, panel, load=ToyChat(ROUNDING, noise_when={"load": ROUGH}, gap_s=0.0005), **arms):
        ec("run", "--protocol", "study")
    checks = statuses(gate_checks(ec, "--measures", "gen.regret-cache,gen.regret-load,regret-long", status=1))
    assert len(checks) == 9
    assert {key for key, status in checks.items() if status == "regression"} == {
        ("cache", "gen.regret-cache"),
        ("cache", "gen.regret-load"),  # it has seen those prompts too
        ("load", "gen.regret-load"),
        ("long", "gen.regret-long"),
    }
    assert checks["long", "gen.regret-cache"] == "pass"
    assert {arm for arm, _ in gate_checks(ec, "--candidate", "long")} == {"long"}
    summary = (ec.run / "SUMMARY.md").read_text()
    assert "load against itself, regret under load: worse;" in summary
    assert "| long | on a cache hit | 32 of 32 |" in summary
    assert (ec.run / "site/plots/difference-gen-regret-load.svg").is_file()


def test_garbage_under_load_is_a_loss_though_a_few_replies_are_sound(ec):
    sound, asked = ToyChat(ROUNDING, gap_s=0.0005), Counter()

    def garbles(call):
        asked[call.message] += 1
        if asked[call.message] == 1 or call.body["max_tokens"] != 48 or call.number % 8 == 0:
            sound(call)
            return
        for _ in range(48):
            call.delta(content="!")
        tokens = len(toy_tokenizer().encode(f"<s>Be kind.<u>{call.message}<a>").ids)
        call.finish_reply("length", prompt_tokens=tokens, completion_tokens=48)

    with generated_study(ec, 'prompts = 16\nmax_tokens = 48\nconditions = ["load"]', one=garbles):
        assert "gave under load are garbage" in ec("run", "--protocol", "study").said
    assert statuses(gate_checks(ec, status=1))["one", "gen.regret-load"] == "regression"


def test_a_condition_that_was_not_met_is_said(ec):
    def forgetful(call):
        ToyChat(gives="text")(call)

    with generated_study(ec, FEW + '\nconditions = ["cache", "load"]', one=forgetful):
        ec("run", "--protocol", "study")
    assert (
        "Only 0 of 8 prompts" in findings(ec)["gen-cache:one"] and "one after another" in findings(ec)["gen-load:one"]
    )


def test_an_optional_condition_that_is_not_met_is_named_and_fails_nothing(ec):
    def forgetful(call):
        ToyChat(gives="text")(call)

    panel = 'prompts = 32\nmax_tokens = 48\nconditions = ["cache", "load"]\noptional_conditions = ["cache", "load"]'
    with generated_study(ec, panel, one=forgetful):
        ec("run", "--protocol", "study")
    assert set(gate_checks(ec, status=0)) == {("one", "gen.regret-load"), ("one", "gen.blunders-load")}
    gate_checks(ec, "--measures", "gen.regret-cache", status=4)


def test_it_stops_at_the_first_look_that_decides_and_goes_on_for_a_new_arm(ec):
    with generated_study(ec, "max_tokens = 48\nstop_early = true", mine=ToyChat(ROUNDING), rough=ToyChat(2 * ROUGH)):
        assert "Decided after 16 of 64 prompts" in ec("run", "--protocol", "study").err
        assert len(scores_of(ec, "rough")) == 16 and ec("status", "--json").json["complete"]
        with ScriptedServer(ToyChat(ROUNDING)) as same:
            ec("add-arm", f"same={same.url}")
            ec("run")
    # 16 prompts cannot rule out blunders at the margin, however alike the replies are.
    assert len(scores_of(ec, "rough")) == len(scores_of(ec, "same")) > 16
    assert (
        statuses(gate_checks(ec, "--candidate", "same", "--measures", "gen.regret", status=0))["same", "gen.regret"]
        == "pass"
    )


def test_replies_that_cannot_be_scored_give_no_verdict(ec):
    def thinks(call):
        call.delta(reasoning_content=" bal")
        ToyChat(gives="text", hidden_tokens=1)(call)

    with generated_study(ec, FEW, mine=ToyChat(), hides=ToyChat(gives="text", hidden_tokens=40), thinks=thinks):
        ec("run", "--protocol", "study")
    assert set(statuses(gate_checks(ec, status=4)).values()) == {"inconclusive"}
    assert "In 8, the server generated more tokens than it sent" in findings(ec)["gen-unscored:hides"]
    assert "thinking = false" in findings(ec)["gen-unscored:thinks"]


def test_a_server_that_refuses_log_probs_and_limits_its_rate_is_scored_from_its_chunks(ec):
    def strict(call):
        call.answer(400, {"error": "logprobs is not supported"}) if "logprobs" in call.body else ToyChat()(call)

    with generated_study(ec, FEW, hosted=rate_limited(strict, 24, 1)):
        assert "rate limit" in ec("run", "--protocol", "study").err
    assert [score["evidence"] for score in scores_of(ec, "hosted").values()] == ["chunks"] * 8
    assert read(ec.run / "gen/hosted-replies.json")["checks"]["fields"] == {
        "presence_penalty": 0,
        "frequency_penalty": 0,
    }


def test_a_server_like_vllm_gives_its_ids_and_another_is_the_teacher(ec):
    def prompt_logprobs(call):
        tokens, entries = call.body["prompt"], [None]
        for place in range(1, len(tokens)):
            row = log_softmax(logits_after(tokens[:place]))
            chosen = [*np.argsort(-row)[: call.body["prompt_logprobs"]].tolist(), tokens[place]]
            entries.append({token: {"logprob": row[token]} for token in chosen})
        call.answer(200, {"choices": [{"prompt_logprobs": entries}]})

    def with_ids(call):
        if "cache_salt" in call.body:
            call.answer(400, {"error": "extra fields are not permitted"})
            return
        prompt = toy_tokenizer().encode(f"<s>Be kind.<u>{call.message}<a>").ids
        tokens = [token for token, _ in ToyChat(ROUGH).generate(prompt, call.body["max_tokens"])]
        ids = {"token_ids": tokens} if call.body.get("return_token_ids") else {}
        call.event({"choices": [{"index": 0, "delta": {"content": toy_tokenizer().decode(tokens)}, **ids}]})
        call.finish_reply("length", prompt_tokens=len(prompt), completion_tokens=len(tokens))

    with ScriptedServer(prompt_logprobs) as teacher, generated_study(ec, FEW, vllm=with_ids) as servers:
        servers["vllm"].pages["/v1/models"] = {"data": [{"id": "toy", "max_model_len": 4096}]}
        ec("run", "--protocol", "study")
        in_process = scores_of(ec, "vllm")
        edit(ec.folder / "study/protocol.toml", '"toy-model"', '"url"')
        edit(ec.folder / "study/ec.toml", "[urls]", f'[urls]\nexact = "{teacher.url}"')
        ec("freeze", "study", "--amend", "a served teacher")
        ec("run")
    assert len(teacher.calls) >= 8
    for key, score in scores_of(ec, "vllm").items():
        assert score["evidence"] == "ids" and score["known"] == pytest.approx(in_process[key]["known"], abs=1e-4)


def test_a_killed_step_resumes_and_the_run_holds_no_text(ec):
    with generated_study(ec, FEW, slow=ToyChat(ROUGH, gap_s=0.002)) as servers:
        ec("fetch", "--protocol", "study")
        ec("build-prompts")
        with ec.start("generate", "slow") as process:
            journal = ec.run / "gen/slow-replies.json.journal"
            wait_for(lambda: journal.exists() and journal.read_text().count("\n") >= 3)
            process.send_signal(signal.SIGKILL)
        assert ec("status").out.strip().endswith(f"ec generate slow --run {ec.run}")
        before = len(servers["slow"].calls)
        assert "generate --score" in ec("generate", "slow").err
        assert len(servers["slow"].calls) - before <= 7  # with the probe
        ec("generate", "--score")
        ec("run")
    published = "".join(path.read_text() for path in ec.run.rglob("*.json"))
    saved = [json.loads(gzip.decompress(path.read_bytes())) for path in (ec.data / "generated").iterdir()]
    texts = [one["content"].strip()[:12] for one in saved if "content" in one]
    assert len(texts) >= 8 and not any(text in published for text in texts)


def test_an_amendment_and_another_teacher_are_not_mixed_in(ec):
    with generated_study(ec, FEW, one=ToyChat(ROUGH)):
        ec("run", "--protocol", "study")
        edit(ec.folder / "study/protocol.toml", "prompts = 8", "prompts = 10")
        ec("freeze", "study", "--amend", "more prompts")
        assert "first scored by another build" in ec("run", status=2, env={"TOY_VERSION": "toy 2"}).err
        ec("run")
        assert len(scores_of(ec, "one")) == 10
        edit(ec.folder / "study/protocol.toml", "max_tokens = 16", "max_tokens = 12")
        ec("freeze", "study", "--amend", "shorter")
        assert "--redo stale" in ec("run", status=2).err
        ec("run", "--redo", "stale")
        assert {score["known"]["tokens"] for score in scores_of(ec, "one").values()} == {12}
        ec("run", "--redo", "all")


def test_a_forged_regret_is_found_by_deep_and_an_impossible_one_without(ec):
    with generated_study(ec, FEW, one=ToyChat(ROUGH)):
        ec("run", "--protocol", "study")
    path = ec.run / "gen/scores.json"
    scores = read(path)
    sums = next(one["known"] for one in scores["results"] if one["known"]["regret"] > one["known"]["blunder_regret"])
    for regret, flags, complaint in ((sums["blunder_regret"], ["--deep"], "known.regret"), (-1.0, [], "contradict")):
        sums["regret"] = regret
        path.write_text(json.dumps(scores))
        repair(ec.run)
        ec("summarize")
        assert complaint in ec("verify", *flags, status=1).out
