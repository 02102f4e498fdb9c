"""The random id that tells one store from another."""

from typing import NamedTuple

from seqctl.db.database import Database


class StoreIdentity(NamedTuple):
    id: str
    last_v1_job_id: int  # work up to these ids was stored by 0.1.0
    last_v1_message_id: int


def read_identity(db: Database) -> StoreIdentity:
    (row,) = db.rows(db.queries("db")("identity"))
    return StoreIdentity(*row)
