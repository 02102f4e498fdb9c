import { Logger, makeWorkerUtils, run } from "graphile-worker";
import { handle, produce, runPeer, spec } from "./workload.mjs";

const errorsOnly = new Logger(() => (level, text) => {
  if (level === "error") console.error(text);
});
const shared = { connectionString: spec.dsn, logger: errorsOnly };

async function producer() {
  const queue = await makeWorkerUtils(shared);
  await queue.migrate();
  await produce(
    (payload) => queue.addJob("noop", payload),
    (payloads) => queue.addJobs(payloads.map((payload) => ({ identifier: "noop", payload }))),
  );
  await queue.release();
}

async function worker() {
  const settings = {
    concurrentJobs: spec.concurrency,
    maxPoolSize: spec.concurrency + 1,
    localQueue: { size: spec.batch },
    completeJobBatchDelay: 0,
    failJobBatchDelay: 0,
  };
  await run({ ...shared, preset: { worker: settings }, taskList: { noop: async ({ t }) => handle(t) } });
}

await runPeer(producer, worker);
