BEGIN TRANSACTION;
CREATE TABLE seq_queue_dead (
    id integer primary key,
    queue text not null,
    payload text not null,
    read_ct integer not null,
    reason text,
    created_at integer not null,
    dead_at integer not null
);
INSERT INTO "seq_queue_dead" VALUES(1,'mail','"refuse"',1,'HTTP 503 from Zoë''s server',1798761600000000,1798761600000000);
INSERT INTO "seq_queue_dead" VALUES(6719983660516137,'mail','"refuse"',1,'HTTP 503 from Zoë''s server',1798761600000000,1798761600000000);
CREATE TABLE seq_queue_messages (
    id integer primary key autoincrement,
    queue text not null,
    payload text not null,
    visible_at integer not null default (strftime('%s') * 1000000),
    read_ct integer not null default 0,
    created_at integer not null default (strftime('%s') * 1000000)
);
INSERT INTO "seq_queue_messages" VALUES(2,'mail','"retry"',1798761601000000,1,1798761600000000);
INSERT INTO "seq_queue_messages" VALUES(3,'mail','{"name":"Zoë","n":[1,2.5,null]}',1798761660000000,0,1798761600000000);
CREATE TABLE seqctl_failed_rows (
    relation text not null,
    row_key text not null,
    queue text not null,
    field text not null,
    state text not null,
    requeued integer not null default 0,
    primary key (row_key, relation)
);
CREATE TABLE seqctl_imports (
    number bigint not null,
    at_ms bigint not null,
    kind text not null,
    primary key (number, at_ms, kind)
);
INSERT INTO "seqctl_imports" VALUES(1,1798761600000,'dead');
INSERT INTO "seqctl_imports" VALUES(1,1798761600000,'job');
CREATE TABLE seqctl_jobs (
    id integer primary key autoincrement,
    run_at bigint not null,
    created_at bigint not null,
    claims bigint not null default 0,
    priority integer not null default 0,
    attempts integer not null default 0,
    interruptions integer not null default 0,
    requires_network integer not null default 1,
    state text not null,
    queue text not null,
    type text not null,
    lease_until bigint,
    expires_at bigint,
    failed_at bigint,
    imported_at bigint,
    progress double precision,
    worker text,
    order_key text,
    dedupe_key text,
    external_id text,
    overrides text,
    last_error text,
    history text,
    payload text not null
);
INSERT INTO "seqctl_jobs" VALUES(1,1798761600000000,1798761600000000,2,0,1,0,1,'failed','default','task',NULL,NULL,1798761600000000,NULL,NULL,'e73e1874254f',NULL,NULL,NULL,NULL,'HTTP 503 from Zoë''s server','1798761600000000 [1,"HTTP 503 from Zoë''s server","Traceback (most recent call last):\n  File \"tasks.py\", line 25, in handle\nseqctl.errors.NonRetryableError: HTTP 503 from Zoë''s server\n"]
','"refuse"');
INSERT INTO "seqctl_jobs" VALUES(2,1798761600000000,1798761600000000,2,0,0,0,1,'detached','default','task',NULL,NULL,NULL,NULL,NULL,'e73e1874254f',NULL,NULL,'upload-1',NULL,NULL,NULL,'"detach"');
INSERT INTO "seqctl_jobs" VALUES(3,1798761601000000,1798761600000000,2,0,1,0,1,'ready','default','task',NULL,NULL,NULL,NULL,NULL,'e73e1874254f','k',NULL,NULL,NULL,'ConnectionError: HTTP 503 from Zoë''s server','1798761600000000 [1,"ConnectionError: HTTP 503 from Zoë''s server","Traceback (most recent call last):\n  File \"tasks.py\", line 25, in handle\nConnectionError: HTTP 503 from Zoë''s server\n"]
','"retry"');
INSERT INTO "seqctl_jobs" VALUES(4,1798761600000000,1798761600000000,0,0,0,0,1,'parked','default','task',NULL,NULL,NULL,NULL,NULL,NULL,'k',NULL,NULL,NULL,NULL,NULL,'"second"');
INSERT INTO "seqctl_jobs" VALUES(5,1798761600000000,1798761600000000,0,3,0,0,1,'ready','default','task',NULL,1799761600000000,NULL,NULL,NULL,NULL,NULL,'d',NULL,'{"max_attempts":2}',NULL,NULL,'{"nul":"\u0000"}');
INSERT INTO "seqctl_jobs" VALUES(6,1798761600000000,1798761600000000,0,0,1,0,1,'failed','default','task',NULL,NULL,1798761600000000,1798761600000000,NULL,NULL,NULL,NULL,NULL,NULL,'HTTP 503 from Zoë''s server','1798761600000000 [1,"HTTP 503 from Zoë''s server","Traceback (most recent call last):\n  File \"tasks.py\", line 25, in handle\nseqctl.errors.NonRetryableError: HTTP 503 from Zoë''s server\n"]
','"refuse"');
CREATE TABLE seqctl_pauses (queue text primary key, reason text, until bigint);
INSERT INTO "seqctl_pauses" VALUES('mail','frozen',NULL);
CREATE TABLE seqctl_queues (queue text primary key);
INSERT INTO "seqctl_queues" VALUES('mail');
CREATE TABLE seqctl_schedules (
    name text primary key,
    timing text not null,
    action text not null,
    owner text not null,
    next_run_at bigint not null,
    claims bigint not null default 0,
    lease_until bigint,
    last_run_at bigint,
    last_outcome text,
    last_detail text,
    position text
);
INSERT INTO "seqctl_schedules" VALUES('nightly','0 3 * * * UTC','call print','tasks:app',1798772400000000,0,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE seqctl_schema_version (version integer not null);
INSERT INTO "seqctl_schema_version" VALUES(1);
CREATE TABLE seqctl_types (
    type text primary key,
    queue text not null,
    former_queue text,
    concurrency integer,
    rate_max integer,
    rate_per_ms bigint,
    backoff text not null,
    starts text not null default '[]'
);
INSERT INTO "seqctl_types" VALUES('task','default',NULL,5,100,1000,'{"max_attempts":5,"base_delay_ms":1000,"max_delay_ms":60000,"jitter":false,"delays_ms":null,"spread_ms":0}','[[1798761600000000,3]]');
CREATE TABLE seqctl_workers (
    id text primary key,
    started_at bigint not null,
    heartbeat_at bigint not null,
    draining integer not null default 0,
    report text not null
);
CREATE INDEX seqctl_jobs_ready on seqctl_jobs (queue, type, requires_network, priority desc, run_at, id)
    where state = 'ready';
CREATE INDEX seqctl_jobs_active on seqctl_jobs (type) where state = 'active';
CREATE INDEX seqctl_jobs_resting on seqctl_jobs (state, id) where state = 'failed' or state = 'detached';
CREATE INDEX seqctl_jobs_new on seqctl_jobs (queue, id) where state = 'new';
CREATE INDEX seqctl_jobs_line on seqctl_jobs (queue, order_key, id) where state in ('new', 'parked');
CREATE UNIQUE INDEX seqctl_jobs_holder on seqctl_jobs (queue, order_key)
    where order_key is not null and state in ('ready', 'active', 'detached');
CREATE UNIQUE INDEX seqctl_jobs_dedupe on seqctl_jobs (queue, dedupe_key)
    where dedupe_key is not null and state <> 'failed';
CREATE INDEX seqctl_jobs_expiry on seqctl_jobs (expires_at)
    where expires_at is not null and state in ('new', 'parked', 'ready');
CREATE INDEX seq_queue_ready_idx on seq_queue_messages (queue, visible_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('seq_queue_messages',3);
INSERT INTO "sqlite_sequence" VALUES('seqctl_jobs',6);
COMMIT;
