"""What `ec init` makes of the user's text for Block Q: documents, or conversations."""

from contextlib import suppress
from dataclasses import dataclass

from enginecompare.base.errors import InputError
from enginecompare.base.text import counted, listing
from enginecompare.drafts.user_files import UserFiles
from enginecompare.prompts.chat_documents import domains_of
from enginecompare.prompts.documents import texts_of_file
from enginecompare.prompts.examples import Example, example_of, prompt_records
from enginecompare.prompts.records import holds_records
from enginecompare.prompts.texts import Text


@dataclass(frozen=True)
class UserText:
    files: UserFiles
    texts: list[Text]
    chats: list[Example]
    """In place of the texts."""

    @classmethod
    def read(cls, files: UserFiles, field: str | None) -> "UserText":
        """Every file is read now, so that a fault in one shows before anything is written."""
        try:
            found = [text for name, path in files.paths.items() for _, text in texts_of_file(path, name, field)]
        except InputError:
            if chats := _conversations(files, field):
                return cls(files, [], chats)
            raise
        if not (texts := [text for text in found if not text.is_blank]):
            raise InputError(f"{files.named} holds no text.")
        return cls(files, texts, [])

    @property
    def has_records(self) -> bool:
        return any(map(holds_records, self.files.paths))

    @property
    def answered(self) -> list[Example]:
        return [one for one in self.chats if _has_assistant(one)]

    def in_words(self) -> list[str]:
        if not self.chats:
            return []
        lines = [f"Read {counted(len(self.chats), 'conversation')} from {self.files.named}."]
        if lacking := len(self.chats) - len(self.answered):
            lines.append(f"Left out: {lacking:,} with no turn of the assistant's, or with parts that are not text.")
        domains = sorted(set(domains_of(self.chats, "other")))
        by_domain = f", and given by domain: {listing(domains, 8)}" if len(domains) > 1 else ""
        return [*lines, f"The assistant's turns are scored through the chat template{by_domain}."]


def _has_assistant(example: Example) -> bool:
    return example.whole.is_text and any(message.role == "assistant" for message in example.whole.messages)


def _conversations(files: UserFiles, field: str | None) -> list[Example]:
    with suppress(InputError):
        records = (record for name, data in files.contents() for record in prompt_records(name, data, field, None))
        examples = list(filter(None, (example_of(record, field, is_graded=False) for record in records)))
        if any(map(_has_assistant, examples)):
            return examples
    return []
