"""A small messaging engine. Its tables are the truth, and its four queues only point at their rows."""

import json
import os
import smtplib
from email.message import EmailMessage
from urllib.request import ProxyHandler, Request, build_opener

from seqctl import App, Row

app = App()

TABLES = [
    "create table if not exists runs (id text primary key, channel text, address text, status text)",
    "create table if not exists signals (id text primary key, body text, processed_at timestamp)",
    "create table if not exists deliveries (id text primary key, body text, status text)",
]
RUN = Row("runs", key="run_id", todo={"status": "running"})
SIGNAL = Row("signals", key="signal_id", todo={"processed_at": None})
DELIVERY = Row("deliveries", key="delivery_id", todo={"status": "pending"})
HTTP = build_opener(ProxyHandler({}))  # the receiver is local


def execute(conn, sql, *values):
    """The same SQL on sqlite3, which writes a parameter as ?, and on psycopg, which writes %s."""
    return conn.execute(sql.replace("?", "%s") if hasattr(conn, "pgconn") else sql, values)


def post(path, id, body):
    headers = {"Content-Type": "application/json", "Idempotency-Key": id}
    request = Request(os.environ["RECEIVER_URL"] + path, body.encode(), headers)
    HTTP.open(request, timeout=10).close()  # raises unless the answer is 2xx


# Producing: the row and its message go into one transaction.


def start_run(conn, id, channel, address):
    execute(conn, "insert into runs values (?, ?, ?, 'running')", id, channel, address)
    app.send(f"seq_{channel}", {"v": 1, "run_id": id}, conn=conn)


def record_signal(conn, id, body):
    execute(conn, "insert into signals values (?, ?, null)", id, body)
    app.send("seq_signals", {"v": 1, "signal_id": id}, conn=conn)


# Consuming: each function runs with its row locked and still to do. It writes last, because on SQLite the
# first write locks the whole file.


def set_status(message, table, status):
    execute(message.conn, f"update {table} set status = ? where id = ?", status, message.row["id"])


@app.consumer("seq_email", row=RUN, on_exhausted=lambda message, error: set_status(message, "runs", "failed"))
def email(message):
    mail = EmailMessage()
    mail["From"], mail["To"], mail["Subject"] = "engine@example.test", message.row["address"], "Welcome"
    mail["Message-ID"] = f"<{message.row['id']}@example.test>"
    with smtplib.SMTP("127.0.0.1", int(os.environ["SMTP_PORT"]), "localhost", timeout=10) as smtp:
        smtp.send_message(mail)
    set_status(message, "runs", "done")


@app.consumer("seq_sms", row=RUN, on_exhausted=lambda message, error: set_status(message, "runs", "failed"))
def sms(message):
    post("/sms", message.row["id"], json.dumps({"to": message.row["address"], "text": "Welcome"}))
    set_status(message, "runs", "done")


@app.consumer("seq_signals", row=SIGNAL)
def signal(message):
    """Tell the customer about it, by webhook."""
    id, event = message.row["id"], json.loads(message.row["body"])
    execute(message.conn, "update signals set processed_at = current_timestamp where id = ?", id)
    execute(message.conn, "insert into deliveries values (?, ?, 'pending')", id, json.dumps({"event": event}))
    app.send("seq_webhooks", {"v": 1, "delivery_id": id}, conn=message.conn)


@app.consumer(
    "seq_webhooks",
    row=DELIVERY,
    on_exhausted=lambda message, error: set_status(message, "deliveries", "failed"),
)
def webhook(message):
    post("/webhook", message.row["id"], message.row["body"])
    set_status(message, "deliveries", "delivered")


# Recovering: a row that is still to do and has no message gets a new one.

app.sweep(
    "reap",
    sql="select 1 as v, id as run_id, 'seq_' || channel as queue from runs where status = 'running'",
    every_ms=2000,
)
app.sweep(
    "signals",
    sql="select 1 as v, id as signal_id from signals where processed_at is null",
    queue="seq_signals",
    every_ms=2000,
)
app.sweep(
    "webhooks",
    sql="select 1 as v, id as delivery_id from deliveries where status = 'pending'",
    queue="seq_webhooks",
    every_ms=2000,
)
