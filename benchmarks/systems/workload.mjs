// The Node twin of workload.py, which explains the roles and the marks.
import { renameSync, writeFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";

export const spec = JSON.parse(process.env.BENCH_SPEC);

const role = process.argv[2];
const monotonic = () => Number(process.hrtime.bigint()) / 1e9;
const pad = "x".repeat(60);
const payload = (i) => ({ i, t: monotonic(), pad });
const waits = spec.time_pickup ? [] : null;
let count = 0;

function mark(name, facts) {
  writeFileSync(`draft.${name}`, JSON.stringify({ at: monotonic(), ...facts }));
  renameSync(`draft.${name}`, `${name}.${process.pid}.mark`);
}

export function handle(sentAt) {
  waits?.push(monotonic() - sentAt);
  count += 1;
  if (count === 1) mark("first");
  if (count === spec.expect) mark("last", { waits });
}

export async function produce(one, many) {
  const step = role === "bulk" ? 1000 : 1;
  const send = (start, stop) =>
    role === "bulk" ? many(Array.from({ length: stop - start }, (_, i) => payload(start + i))) : one(payload(start));

  await send(0, 1);
  const began = monotonic();
  for (let number = 1; number < spec.n; number += step) {
    if (role === "paced") await setTimeout(Math.max(0, 1000 * (began - monotonic()) + number * 10));
    await send(number, Math.min(spec.n, number + step));
  }
  mark("produced", { began });
}

export async function runPeer(producer, worker) {
  if (role === "work") mark("ready");
  await (role === "work" ? worker() : producer());
}
