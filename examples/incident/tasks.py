"""The incident of docs/runbook.md. `python tasks.py` makes it: 20,000 webhooks, of which 5,000 fail."""

from seqctl import App, NonRetryableError

app = App(concurrency=100)
outage = __name__ == "__main__"


@app.job("webhook", queue="webhooks", max_attempts=2, base_delay_ms=1)
def webhook(job):
    n = job.payload["n"]
    url = f"https://customer{n % 700}.example/hooks/{n}"
    if outage and n % 20 < 3:
        raise ConnectionError(f"HTTP 503 from {url}")
    if outage and n % 40 in (3, 4, 5):
        raise TimeoutError(f"no reply from 192.0.2.{n % 250}:443 in {9000 + n % 999}ms")
    if n % 40 == 6:
        raise NonRetryableError(f"HTTP 410 from {url}")


if __name__ == "__main__":
    webhook.enqueue_many({"n": n} for n in range(20_000))
    app.run(drain=True)
