"""A prompt of several turns, each of which follows the server's own reply to the one before."""

from collections.abc import Callable, Sequence

from enginecompare.base.chats import Chat, Message
from enginecompare.base.reasoning import final_answer
from enginecompare.client.exchange import Exchange
from enginecompare.client.reply import CONTENT, Reply


class Dialogue:
    """Its reply is that to the last turn, or to the first that failed."""

    def __init__(self, chat: Chat, later_turns: Sequence[str], prepare: Callable[[Chat], Exchange]) -> None:
        self._chat, self._later_turns, self._prepare = chat, later_turns, prepare
        self.reply = Reply()

    def send(self) -> Reply:
        chat = self._chat
        for turn in self._later_turns:
            if self._ask(chat).error:
                return self.reply
            said = Message(role="assistant", content=final_answer(self.reply.text(CONTENT)))
            chat = chat.followed_by(said, Message(role="user", content=turn))
        return self._ask(chat)

    def _ask(self, chat: Chat) -> Reply:
        exchange = self._prepare(chat)
        self.reply = exchange.reply
        return exchange.send()
