"""Messages on their way to a scheduler. They get lost, overtake each other, and come again long afterwards."""

from dataclasses import dataclass

from windward.protocol.task_api import Reply


@dataclass(eq=False)
class Envelope:
    message: object
    on_reply: object
    #: The first to come back.
    reply: Reply | None = None
    #: How many copies are in the post, or with a scheduler.
    copies: int = 0


class Network:
    def __init__(self, world):
        self.under_way = []
        self._world, self._dice, self._old = world, world.dice, []

    def send(self, message, on_reply=lambda _: None):
        self.insist(letter := Envelope(message, on_reply))
        return letter

    def insist(self, letter):
        if not letter.copies or self._world.unlucky(0.05):
            letter.copies += 1
            self.under_way.append(letter)

    def deliver(self, server):
        letter = self.under_way.pop(self._dice.randrange(len(self.under_way)))
        if self._world.unlucky(0.04):
            self._world.note("lost", letter.message)
            letter.copies -= 1
            return
        self._world.note(f"{server.name} gets", letter.message)
        self._old.append(letter)
        server.take(letter)

    def answer(self, letter, reply):
        letter.copies -= 1
        if not letter.reply and not self._world.unlucky(0.03):
            letter.reply = reply
            letter.on_reply(reply)

    def repeat_an_old_one(self):
        if self._old:
            letter = self._dice.choice(self._old[-30:])
            letter.copies += 1
            self.under_way.append(letter)
