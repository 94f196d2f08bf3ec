"""Hides a secret in an answer, in case the destination repeats it in an error or an echo."""

from __future__ import annotations

# A shorter text would turn up by chance, and masking it would damage honest answers.
_SHORTEST = 6


class SecretMask:
    """Replaces a header's credential, less a scheme such as Bearer, with as many asterisks."""

    def __init__(self, value: bytes) -> None:
        credential = value.split()[-1]
        self._secret = credential if len(credential) >= _SHORTEST else value
        self._held = b""

    def whole(self, text: bytes) -> bytes:
        """Return a complete text, masked."""
        if len(self._secret) < _SHORTEST:
            return text
        return text.replace(self._secret, b"*" * len(self._secret))

    def feed(self, chunk: bytes) -> bytes:
        """Return a stream's next part, masked. An end that could begin the secret is held back."""
        text = self.whole(self._held + chunk)
        starts = range(max(len(text) - len(self._secret) + 1, 0), len(text))
        cut = next((at for at in starts if self._secret.startswith(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def rest(self) -> bytes:
        """Return what is held back, at the end of the stream."""
        return self._held
