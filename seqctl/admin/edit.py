"""Replacing the payload of one job or dead letter."""

from seqctl.errors import NotFoundError, SeqctlError
from seqctl.records import AdminStore, Record, Scope


def replace_payload(store: AdminStore, record: Record, raw: bytes) -> None:
    """Raises, and changes nothing, if the record is no longer as it was read."""
    if store.edit({record.number: raw}, as_of=record):
        return
    if not any(store.scan(Scope([record.number], record.queue))):
        raise NotFoundError(f"{record.id} has left the store meanwhile, so nothing changed.")
    raise SeqctlError(f"{record.id} was started or changed meanwhile, so nothing changed.")
