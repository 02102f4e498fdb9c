SELECT pg_catalog.set_config('search_path', '', false);
CREATE SCHEMA seq;
CREATE SCHEMA seqctl;
CREATE TABLE seq.queue_dead (
    id bigint NOT NULL,
    queue character varying(32) NOT NULL,
    payload jsonb NOT NULL,
    read_ct integer NOT NULL,
    reason text,
    created_at timestamp with time zone NOT NULL,
    dead_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE seq.queue_messages (
    id bigint NOT NULL,
    queue character varying(32) NOT NULL,
    payload jsonb NOT NULL,
    visible_at timestamp with time zone DEFAULT now() NOT NULL,
    read_ct integer DEFAULT 0 NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE SEQUENCE seq.queue_messages_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE seq.queue_messages_id_seq OWNED BY seq.queue_messages.id;
CREATE TABLE seqctl.failed_rows (
    relation text NOT NULL,
    row_key text NOT NULL,
    queue text NOT NULL,
    field text NOT NULL,
    state text NOT NULL,
    requeued integer DEFAULT 0 NOT NULL
);
CREATE TABLE seqctl.imports (
    number bigint NOT NULL,
    at_ms bigint NOT NULL,
    kind text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE seqctl.jobs (
    id bigint NOT NULL,
    run_at bigint NOT NULL,
    created_at bigint NOT NULL,
    claims bigint DEFAULT 0 NOT NULL,
    priority integer DEFAULT 0 NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    interruptions integer DEFAULT 0 NOT NULL,
    requires_network integer DEFAULT 1 NOT NULL,
    state text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    lease_until bigint,
    expires_at bigint,
    failed_at bigint,
    imported_at bigint,
    progress double precision,
    worker text,
    order_key text COLLATE pg_catalog."C",
    dedupe_key text COLLATE pg_catalog."C",
    external_id text,
    overrides text,
    last_error text,
    history text,
    payload text NOT NULL
);
ALTER TABLE seqctl.jobs ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME seqctl.jobs_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE seqctl.pauses (
    queue text NOT NULL,
    reason text,
    until bigint
);
CREATE TABLE seqctl.queues (
    queue text NOT NULL
);
CREATE TABLE seqctl.schedules (
    name text NOT NULL,
    timing text NOT NULL,
    action text NOT NULL,
    owner text NOT NULL,
    next_run_at bigint NOT NULL,
    claims bigint DEFAULT 0 NOT NULL,
    lease_until bigint,
    last_run_at bigint,
    last_outcome text,
    last_detail text,
    "position" text
);
CREATE TABLE seqctl.schema_version (
    version integer NOT NULL
);
CREATE TABLE seqctl.types (
    type text NOT NULL,
    queue text NOT NULL,
    former_queue text,
    concurrency integer,
    rate_max integer,
    rate_per_ms bigint,
    backoff text NOT NULL,
    starts text DEFAULT '[]'::text NOT NULL
);
CREATE TABLE seqctl.workers (
    id text NOT NULL,
    started_at bigint NOT NULL,
    heartbeat_at bigint NOT NULL,
    draining integer DEFAULT 0 NOT NULL,
    report text NOT NULL
);
ALTER TABLE ONLY seq.queue_messages ALTER COLUMN id SET DEFAULT nextval('seq.queue_messages_id_seq'::regclass);
INSERT INTO seq.queue_dead VALUES (1, 'mail', '"refuse"', 1, 'HTTP 503 from Zoë''s server', '2027-01-01 00:00:00+00', '2027-01-01 00:00:00+00');
INSERT INTO seq.queue_dead VALUES (1588382925342916, 'mail', '"refuse"', 1, 'HTTP 503 from Zoë''s server', '2027-01-01 00:00:00+00', '2027-01-01 00:00:00+00');
INSERT INTO seq.queue_messages VALUES (2, 'mail', '"retry"', '2027-01-01 00:00:01+00', 1, '2027-01-01 00:00:00+00');
INSERT INTO seq.queue_messages VALUES (3, 'mail', '{"n": [1, 2.5, null], "name": "Zoë"}', '2027-01-01 00:01:00+00', 0, '2027-01-01 00:00:00+00');
INSERT INTO seqctl.imports VALUES (1, 1798761600000, 'dead');
INSERT INTO seqctl.imports VALUES (1, 1798761600000, 'job');
INSERT INTO seqctl.jobs OVERRIDING SYSTEM VALUE VALUES (4, 1798761600000000, 1798761600000000, 0, 0, 0, 0, 1, 'parked', 'default', 'task', NULL, NULL, NULL, NULL, NULL, NULL, 'k', NULL, NULL, NULL, NULL, NULL, '"second"');
INSERT INTO seqctl.jobs OVERRIDING SYSTEM VALUE VALUES (1, 1798761600000000, 1798761600000000, 2, 0, 1, 0, 1, 'failed', 'default', 'task', NULL, NULL, 1798761600000000, NULL, NULL, '9d0926069028', NULL, NULL, NULL, NULL, 'HTTP 503 from Zoë''s server', '1798761600000000 [1,"HTTP 503 from Zoë''s server","Traceback (most recent call last):\n  File \"tasks.py\", line 25, in handle\nseqctl.errors.NonRetryableError: HTTP 503 from Zoë''s server\n"]
', '"refuse"');
INSERT INTO seqctl.jobs OVERRIDING SYSTEM VALUE VALUES (3, 1798761601000000, 1798761600000000, 2, 0, 1, 0, 1, 'ready', 'default', 'task', NULL, NULL, NULL, NULL, NULL, '9d0926069028', 'k', NULL, NULL, NULL, 'ConnectionError: HTTP 503 from Zoë''s server', '1798761600000000 [1,"ConnectionError: HTTP 503 from Zoë''s server","Traceback (most recent call last):\n  File \"tasks.py\", line 25, in handle\nConnectionError: HTTP 503 from Zoë''s server\n"]
', '"retry"');
INSERT INTO seqctl.jobs OVERRIDING SYSTEM VALUE VALUES (2, 1798761600000000, 1798761600000000, 2, 0, 0, 0, 1, 'detached', 'default', 'task', NULL, NULL, NULL, NULL, NULL, '9d0926069028', NULL, NULL, 'upload-1', NULL, NULL, NULL, '"detach"');
INSERT INTO seqctl.jobs OVERRIDING SYSTEM VALUE VALUES (5, 1798761600000000, 1798761600000000, 0, 3, 0, 0, 1, 'ready', 'default', 'task', NULL, 1799761600000000, NULL, NULL, NULL, NULL, NULL, 'd', NULL, '{"max_attempts":2}', NULL, NULL, '{"nul":"\u0000"}');
INSERT INTO seqctl.jobs OVERRIDING SYSTEM VALUE VALUES (6, 1798761600000000, 1798761600000000, 0, 0, 1, 0, 1, 'failed', 'default', 'task', NULL, NULL, 1798761600000000, 1798761600000000, NULL, NULL, NULL, NULL, NULL, NULL, 'HTTP 503 from Zoë''s server', '1798761600000000 [1,"HTTP 503 from Zoë''s server","Traceback (most recent call last):\n  File \"tasks.py\", line 25, in handle\nseqctl.errors.NonRetryableError: HTTP 503 from Zoë''s server\n"]
', '"refuse"');
INSERT INTO seqctl.pauses VALUES ('mail', 'frozen', NULL);
INSERT INTO seqctl.queues VALUES ('mail');
INSERT INTO seqctl.schedules VALUES ('nightly', '0 3 * * * UTC', 'call print', 'tasks:app', 1798772400000000, 0, NULL, NULL, NULL, NULL, NULL);
INSERT INTO seqctl.schema_version VALUES (1);
INSERT INTO seqctl.types VALUES ('task', 'default', NULL, 5, 100, 1000, '{"max_attempts":5,"base_delay_ms":1000,"max_delay_ms":60000,"jitter":false,"delays_ms":null,"spread_ms":0}', '[[1798761600000000,3]]');
SELECT pg_catalog.setval('seq.queue_messages_id_seq', 3, true);
SELECT pg_catalog.setval('seqctl.jobs_id_seq', 6, true);
ALTER TABLE ONLY seq.queue_dead
    ADD CONSTRAINT queue_dead_pkey PRIMARY KEY (id);
ALTER TABLE ONLY seq.queue_messages
    ADD CONSTRAINT queue_messages_pkey PRIMARY KEY (id);
ALTER TABLE ONLY seqctl.failed_rows
    ADD CONSTRAINT failed_rows_pkey PRIMARY KEY (row_key, relation);
ALTER TABLE ONLY seqctl.imports
    ADD CONSTRAINT imports_pkey PRIMARY KEY (number, at_ms, kind);
ALTER TABLE ONLY seqctl.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY seqctl.pauses
    ADD CONSTRAINT pauses_pkey PRIMARY KEY (queue);
ALTER TABLE ONLY seqctl.queues
    ADD CONSTRAINT queues_pkey PRIMARY KEY (queue);
ALTER TABLE ONLY seqctl.schedules
    ADD CONSTRAINT schedules_pkey PRIMARY KEY (name);
ALTER TABLE ONLY seqctl.types
    ADD CONSTRAINT types_pkey PRIMARY KEY (type);
ALTER TABLE ONLY seqctl.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX queue_ready_idx ON seq.queue_messages USING btree (queue, visible_at);
CREATE INDEX seqctl_jobs_active ON seqctl.jobs USING btree (type) WHERE (state = 'active'::text);
CREATE UNIQUE INDEX seqctl_jobs_dedupe ON seqctl.jobs USING btree (queue, dedupe_key) WHERE ((dedupe_key IS NOT NULL) AND (state <> 'failed'::text));
CREATE INDEX seqctl_jobs_expiry ON seqctl.jobs USING btree (expires_at) WHERE ((expires_at IS NOT NULL) AND (state = ANY (ARRAY['new'::text, 'parked'::text, 'ready'::text])));
CREATE UNIQUE INDEX seqctl_jobs_holder ON seqctl.jobs USING btree (queue, order_key) WHERE ((order_key IS NOT NULL) AND (state = ANY (ARRAY['ready'::text, 'active'::text, 'detached'::text])));
CREATE INDEX seqctl_jobs_line ON seqctl.jobs USING btree (queue, order_key, id) WHERE (state = ANY (ARRAY['new'::text, 'parked'::text]));
CREATE INDEX seqctl_jobs_new ON seqctl.jobs USING btree (queue, id) WHERE (state = 'new'::text);
CREATE INDEX seqctl_jobs_ready ON seqctl.jobs USING btree (queue, type, requires_network, priority DESC, run_at, id) WHERE (state = 'ready'::text);
CREATE INDEX seqctl_jobs_resting ON seqctl.jobs USING btree (state, id) WHERE ((state = 'failed'::text) OR (state = 'detached'::text));
