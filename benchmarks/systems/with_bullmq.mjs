import { Queue, Worker } from "bullmq";
import { Redis } from "ioredis";
import { handle, produce, runPeer, spec } from "./workload.mjs";

const connection = new Redis(spec.dsn, { maxRetriesPerRequest: null });

async function producer() {
  const queue = new Queue("bench", { connection, defaultJobOptions: { removeOnComplete: true } });
  await produce(
    (payload) => queue.add("noop", payload),
    (payloads) => queue.addBulk(payloads.map((data) => ({ name: "noop", data }))),
  );
  await queue.close();
  connection.disconnect();
}

function worker() {
  new Worker("bench", async ({ data }) => handle(data.t), { connection, concurrency: spec.concurrency });
}

await runPeer(producer, worker);
