"""Tying an object to its name and its run: by a checksum, or with a secret by encryption."""

import hashlib
import os

_NONCE_BYTES, _CHECKSUM_BYTES = 12, 16


class Seal:
    def __init__(self, run_id: str, secret: str) -> None:
        self._run_id, self._cipher = run_id, None
        if secret:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            key = hashlib.scrypt(os.fsencode(secret), salt=run_id.encode(), n=1 << 14, r=8, p=1)
            self._cipher = AESGCM(key[:32])

    def _checksum(self, label: bytes, content: bytes | memoryview) -> bytes:
        checksum = hashlib.sha256(label)
        checksum.update(content)
        return checksum.digest()[:_CHECKSUM_BYTES]

    def close(self, name: str, content: bytes) -> bytes:
        label = f"{self._run_id} {name}\n".encode()
        if self._cipher is None:
            return content + self._checksum(label, content)
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, content, label)

    def open(self, name: str, sealed: bytes | memoryview) -> bytes | None:
        """None if it is damaged, was sealed under another name, or with another secret."""
        label, view = f"{self._run_id} {name}\n".encode(), memoryview(sealed)
        if self._cipher is None:
            content, checksum = view[:-_CHECKSUM_BYTES], view[-_CHECKSUM_BYTES:]
            return bytes(content) if self._checksum(label, content) == checksum else None
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(view[:_NONCE_BYTES], view[_NONCE_BYTES:], label)
        except (InvalidTag, ValueError):
            return None
