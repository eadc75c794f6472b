"""An unreliable network to the scheduler, which loses, reorders and repeats messages."""

from dataclasses import dataclass

from windward.protocol.task_api import Reply


@dataclass(eq=False)
class Envelope:
    """A message, with the sender's callback for its reply."""

    message: object
    on_reply: object = lambda _: None
    #: Whether a local worker may leave it in its outbox, and whether it has done so.
    is_durable: bool = False
    is_stored: bool = False
    #: The first reply that arrived.
    reply: Reply | None = None
    #: The number of copies that are in transit or waiting in a scheduler.
    copies: int = 0


class Network:
    def __init__(self, world):
        self.in_transit = []
        self._world, self._rng, self._old = world, world.rng, []

    def send(self, message):
        self.resend(envelope := Envelope(message))
        return envelope

    def resend(self, envelope):
        """Send the message if no copy is in transit, and now and then even if one is."""
        if not envelope.copies or self._world.has_fault(0.05):
            envelope.copies += 1
            self.in_transit.append(envelope)

    def deliver(self, server):
        """Deliver a random message to the server, or lose it."""
        envelope = self.in_transit.pop(self._rng.randrange(len(self.in_transit)))
        if self._world.has_fault(0.04):
            self._world.log("lost", envelope.message)
            envelope.copies -= 1
            return
        self._world.log(f"{server.name} gets", envelope.message)
        self._old.append(envelope)
        server.take(envelope)

    def answer(self, envelope, reply):
        """Pass a reply to the sender, or lose it."""
        envelope.copies -= 1
        if not envelope.reply and not self._world.has_fault(0.03):
            envelope.reply = reply
            envelope.on_reply(reply)

    def repeat_old_message(self):
        if self._old:
            envelope = self._rng.choice(self._old[-30:])
            envelope.copies += 1
            self.in_transit.append(envelope)
