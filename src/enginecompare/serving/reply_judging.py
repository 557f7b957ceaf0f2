"""Analysing and judging the saved replies of a receipt."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.files import inside
from enginecompare.base.jsonio import Json
from enginecompare.checkers.judge import Judge
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.blocks import Analysis
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.sources import ImageSource
from enginecompare.serving.reply_analysis import analyse_reply
from enginecompare.serving.reply_texts import read_reply_text


def sandbox_image(protocol: Protocol) -> str | None:
    image = protocol.sources.get(protocol.block_l.sandbox_image or "") if protocol.block_l else None
    return image.reference if isinstance(image, ImageSource) else None


def judge_for(bundle: Bundle) -> Judge:
    return Judge(bundle.under, sandbox_image(bundle.protocol))


@dataclass(frozen=True)
class ReplyJudging:
    tokenizer: Tokenizer
    sizes: Analysis
    judge: Judge
    checkers: Mapping[str, Json]
    """By prompt id."""
    text_folder: Path

    def result(self, request: Json) -> Json:
        text = read_reply_text(inside(self.text_folder, request["text_file"]), request["text_file_sha256"])
        # What came before an error is not an answer: it is judged as empty, so no code of it runs.
        check = self.judge.judge(
            self.checkers[request["prompt_id"]], "" if request["error"] else text.content, text.reasoning
        )
        head = {key: request[key] for key in ("request_id", "text_file_sha256")}
        return head | analyse_reply(text, request, self.tokenizer, self.sizes) | {"check": check}
