-- Every script is the prelude plus one named block, whose header lists its flags. A script that fails keeps
-- its earlier writes, so each one adds before it removes. Payloads are never decoded and encoded again.
-- ARGV[1] replaces the clock in tests.
--
--   oseq:q:<queue>     sorted set of ids, by visible-at time in milliseconds
--   oseq:m:<id>        hash: queue, payload, read_ct, created_at
--   oseq:dead:<queue>  list of JSON objects, oldest first
--
--   seqctl:store           hash: id, last_v1_message_id
--   seqctl:notes:<queue>   hash: a message's id -> JSON {read_ct, in_flight, lost_reads, interruptions, error,
--                          failed_at}
--   seqctl:retrying:<queue>  sorted set of the ids that have failed and are not in flight, by the time of the failure
--   seqctl:noted_queues    set of the queues that may have notes
--   seqctl:kept:<queue>    while that list is being edited, its front part
--   seqctl:outbox          hash: a batch that a move has taken -> JSON [target id, target label, time, queue, kind]
--   seqctl:outbox:<batch>  list: its dead letters, or five values for each of its messages
--   seqctl:received        set of the batches that moves have brought here
--   seqctl:ledger:<store>  hash: "<time> <number>" of a dead letter of that store -> "<event> <its number here>"
--   seqctl:ledgers         set of those stores
--   seqctl:copies          hash: a dead letter's number here -> JSON [[store, "<time> <number>"], ...]
--   seqctl:imports         set of "<time> <number>": the ledger of 0.1.0, which is only read
--   seqctl:files           hash: digest of a file that is being sent -> "<run> <lines stored>"

-- name: prelude
local call = redis.call
local now = tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

local function whole(number) return string.format('%d', number) end

local function paused(queue)
  local pause = call('HGET', 'seqctl:pauses', queue)
  return pause and (string.match(pause, '^%d+') == '0' or tonumber(string.match(pause, '^%d+')) > now)
end

-- Adds messages. `each(i)` gives the payload, visible-at time, read count and creation time of the i-th.
local function add(queue, count, each)
  local first = call('INCRBY', 'oseq:next_id', count) - count
  if first == 0 then call('HSET', 'seqctl:store', 'last_v1_message_id', 0) end
  call('SADD', 'oseq:queues', queue)
  local members = {}
  for i = 1, count do
    local id = string.format('%016d', first + i)
    local payload, visible_at, reads, created_at = each(i)
    call('HSET', 'oseq:m:' .. id, 'queue', queue, 'payload', payload, 'read_ct', reads, 'created_at', created_at)
    members[#members + 1] = visible_at
    members[#members + 1] = id
    if #members == 1000 or i == count then
      call('ZADD', 'oseq:q:' .. queue, unpack(members))
      members = {}
    end
  end
  redis.pcall('PUBLISH', 'seqctl:wake', queue)  -- a user without channel rights still sends
  return first + 1
end

-- The creation time tells apart messages that share an id, as they do once a flush has reset the counter.
local function token(reads, score, created_at)
  return (tonumber(created_at) or 0) % 1e7 * 1e8 + (tonumber(reads) or 0) * 100 + math.floor(score) % 100
end

-- The message's queue, fields and score, if `given` is still its token. A token of -1 matches any.
local function holding(id, given)
  local fields = redis.pcall('HMGET', 'oseq:m:' .. id, 'queue', 'read_ct', 'created_at')
  local score = fields[1] and call('ZSCORE', 'oseq:q:' .. fields[1], id)
  if score and (given == -1 or given == token(fields[2], score, fields[3])) then return fields[1], fields, score end
end

local function iso(ms)  -- Lua in Redis has no os.date
  local days = math.floor(ms / 86400000) + 719468
  local era, day = math.floor(days / 146097), days % 146097
  local year = math.floor((day - math.floor(day / 1460) + math.floor(day / 36524) - math.floor(day / 146096)) / 365)
  day = day - (365 * year + math.floor(year / 4) - math.floor(year / 100))
  local month = math.floor((5 * day + 2) / 153)
  return string.format('%04d-%02d-%02dT%02d:%02d:%02d.%03dZ', year + era * 400 + (month >= 10 and 1 or 0),
    (month + 2) % 12 + 1, day - math.floor((153 * month + 2) / 5) + 1,
    ms / 3600000 % 24, ms / 60000 % 60, ms / 1000 % 60, ms % 1000)
end

-- cjson alone also takes NaN, Infinity, hexadecimal numbers and raw control characters in strings.
local function is_json(text)
  if not pcall(cjson.decode, text) then return false end
  local bare = text:gsub('\\.', ''):gsub('"[^"%z\1-\31]*"', ''):gsub('true', ''):gsub('false', ''):gsub('null', '')
  return not bare:find('[^%s%d%[%]{}:,.eE+-]')
end

-- Notes are explained in messages/notes.py.
local function note_of(queue, id)
  local text = call('HGET', 'seqctl:notes:' .. queue, id)
  return text and cjson.decode(text) or {read_ct = 0, in_flight = false, lost_reads = 0, interruptions = 0}
end

local function save_note(queue, id, note)
  call('SADD', 'seqctl:noted_queues', queue)
  call('HSET', 'seqctl:notes:' .. queue, id, cjson.encode(note))
  if note.failed_at and not note.in_flight then
    call('ZADD', 'seqctl:retrying:' .. queue, whole(note.failed_at), id)
  else
    call('ZREM', 'seqctl:retrying:' .. queue, id)
  end
end

local function forget_notes(queue, ids)
  if #ids == 0 or call('EXISTS', 'seqctl:notes:' .. queue) == 0 then return end
  call('ZREM', 'seqctl:retrying:' .. queue, unpack(ids))
  call('HDEL', 'seqctl:notes:' .. queue, unpack(ids))
  if call('EXISTS', 'seqctl:notes:' .. queue) == 0 then call('SREM', 'seqctl:noted_queues', queue) end
end

local function bury(id, queue, reason)
  local fields = redis.pcall('HMGET', 'oseq:m:' .. id, 'payload', 'read_ct', 'created_at')
  local payload = fields[1] or 'null'
  if not is_json(payload) then payload = cjson.encode(payload) end  -- keep its bytes, as a string
  call('SADD', 'oseq:queues', queue)
  call('RPUSH', 'oseq:dead:' .. queue, '{"id":' .. cjson.encode(id) .. ',"queue":' .. cjson.encode(queue)
    .. ',"payload":' .. payload .. ',"read_ct":' .. whole(tonumber(fields[2]) or 0) .. ',"reason":'
    .. cjson.encode(reason) .. ',"created_at":"' .. iso(tonumber(fields[3]) or now) .. '","dead_at":"'
    .. iso(now) .. '"}')
  call('ZREM', 'oseq:q:' .. queue, id)
  call('DEL', 'oseq:m:' .. id)
  forget_notes(queue, {id})
end

-- Up to `count` entries of a list, ending with the one that brings them to `budget` bytes.
local function entries_within(key, start, count, budget)
  local entries = {}
  repeat
    local asked = math.min(100, count - #entries)
    local some = call('LRANGE', key, start + #entries, start + #entries + asked - 1)
    for _, entry in ipairs(some) do
      entries[#entries + 1], budget = entry, budget - #entry
      if budget <= 0 then return entries end
    end
  until #some < asked or #entries == count
  return entries
end

local function enter_in_ledger(store, field, value)
  call('SADD', 'seqctl:ledgers', store)
  call('HSET', 'seqctl:ledger:' .. store, field, value)
end

-- name: identity allow-oom
-- A random id, used if this store has none yet. Messages that are here before it is given were sent by 0.1.0.
call('HSETNX', 'seqctl:store', 'id', ARGV[2])
call('HSETNX', 'seqctl:store', 'last_v1_message_id', call('GET', 'oseq:next_id') or 0)
return call('HMGET', 'seqctl:store', 'id', 'last_v1_message_id')

-- name: send
-- queue, delay, payloads...
local visible_at, created_at = whole(now + ARGV[3]), whole(now)
return add(ARGV[2], #ARGV - 3, function(i) return ARGV[3 + i], visible_at, '0', created_at end)

-- name: send_part
-- queue, delay, file, its position before, its position after, payloads... Returns 0 if another run has sent them.
if call('HGET', 'seqctl:files', ARGV[4]) ~= ARGV[5] then return 0 end
local visible_at, created_at = whole(now + ARGV[3]), whole(now)
add(ARGV[2], #ARGV - 6, function(i) return ARGV[6 + i], visible_at, '0', created_at end)
call('HSET', 'seqctl:files', ARGV[4], ARGV[6])
return 1

-- name: end_file allow-oom
-- file, run
if string.match(call('HGET', 'seqctl:files', ARGV[2]) or '', '^%S*') == ARGV[3] then
  call('HDEL', 'seqctl:files', ARGV[2])
end

-- name: load no-writes
-- budget in bytes, ids... Returns the time, how many ids it looked at, and the messages among those. It reads each
-- body and score in one step, and leaves out a message that lacks either: it was just settled, or evicted.
local budget, looked, messages = tonumber(ARGV[2]), 0, {}
while budget > 0 and looked < #ARGV - 2 do
  looked = looked + 1
  local id = ARGV[2 + looked]
  local fields = redis.pcall('HMGET', 'oseq:m:' .. id, 'queue', 'payload', 'read_ct', 'created_at')
  local score = fields[1] and call('ZSCORE', 'oseq:q:' .. fields[1], id)
  if score then
    messages[#messages + 1] = {id, fields[1], fields[2], fields[3], score, fields[4]}
    budget = budget - #(fields[2] or '')
  end
end
return {now, looked, messages}

-- name: settle_and_read allow-oom
-- JSON: {id: token} to delete, {id: [token, delay, give back, error, survived]} to release,
-- {id: [token, reason]} to archive, [[queue, count, visibility, unnoted reads]] to read, and whether to heed pauses.
local delete, release, archive, reads, heed_pauses = unpack(cjson.decode(ARGV[2]))
local changed, messages = {}, {}

local function held(id, given)
  local queue, fields = holding(id, given)
  if queue then changed[#changed + 1] = id end
  return queue, fields
end

local function count_lost(note, reads)
  note.lost_reads, note.interruptions = note.lost_reads + reads, note.interruptions + reads
end

local function note_read(queue, id, count)
  local note = note_of(queue, id)
  if note.in_flight then
    -- A first read may have no note. If the second is lost, an unanswered first was most likely lost too.
    count_lost(note, note.read_ct == 2 and not note.error and note.lost_reads == 0 and 2 or 1)
  end
  note.read_ct, note.in_flight = count, true
  save_note(queue, id, note)
  return {note.lost_reads, note.interruptions, note.error or false}
end

local doomed = {}
for id, given in pairs(delete) do
  local queue = held(id, given)
  if queue then
    local batch = doomed[queue] or {ids = {}, keys = {}}
    doomed[queue], batch.ids[#batch.ids + 1], batch.keys[#batch.keys + 1] = batch, id, 'oseq:m:' .. id
  end
end
for queue, batch in pairs(doomed) do
  call('ZREM', 'oseq:q:' .. queue, unpack(batch.ids))
  call('DEL', unpack(batch.keys))
  forget_notes(queue, batch.ids)
end

for id, change in pairs(release) do
  local queue, fields = held(id, change[1])
  if queue then
    local due, count = now + change[2], tonumber(fields[2]) or 0
    if change[3] then
      count = math.max(0, count - 1)
      call('HSET', 'oseq:m:' .. id, 'read_ct', whole(count))
      if change[2] == 0 then due = math.min(due, tonumber(fields[3]) or due) end
    end
    -- Even, and rounded so that a delay is never cut short.
    due = change[2] == 0 and due - due % 2 or due + due % 2
    call('ZADD', 'oseq:q:' .. queue, whole(due), id)
    if count == 0 then
      forget_notes(queue, {id})
    else
      local note = note_of(queue, id)
      -- A release by hand takes the message from its worker, whose read is then lost.
      if note.in_flight and change[1] == -1 then count_lost(note, 1) end
      if change[5] then note.interruptions = 0 end
      if change[4] ~= cjson.null then note.error, note.failed_at = change[4], now end
      note.read_ct, note.in_flight = count, false
      save_note(queue, id, note)
    end
  end
end

for id, change in pairs(archive) do
  local queue = held(id, change[1])
  if queue then bury(id, queue, change[2]) end
end

for _, read in ipairs(reads) do
  local queue, key = read[1], 'oseq:q:' .. read[1]
  if not (heed_pauses and paused(queue)) then
    local deadline = now + read[3]
    deadline = deadline - 1 + deadline % 2  -- odd, which marks a read
    local found = call('ZRANGE', key, '-inf', whole(now), 'BYSCORE', 'LIMIT', 0, read[2])
    local members, score = {}, whole(deadline)
    for _, id in ipairs(found) do
      local hash = 'oseq:m:' .. id
      local count = redis.pcall('HINCRBY', hash, 'read_ct', '1')
      local fields = type(count) == 'number' and call('HMGET', hash, 'queue', 'payload', 'created_at')
      if fields and fields[1] == queue then
        members[#members + 1] = score
        members[#members + 1] = id
        messages[#messages + 1] = {id, queue, token(count, deadline, fields[3]), fields[2] or 'null', count,
                                   count > read[4] and note_read(queue, id, count) or 0, tonumber(fields[3]) or 0}
      else
        bury(id, queue, 'corrupt: the body of this message is missing or damaged')
      end
    end
    if #members > 0 then call('ZADD', key, unpack(members)) end
  end
end
return {table.concat(changed, '\30'), messages}

-- name: drop_bodiless allow-oom
-- ids... With its hash gone, nothing says which queue a message is in.
local ids, dropped = {}, 0
for i = 2, #ARGV do
  if call('EXISTS', 'oseq:m:' .. ARGV[i]) == 0 then ids[#ids + 1] = ARGV[i] end
end
for _, queue in ipairs(#ids > 0 and call('SMEMBERS', 'oseq:queues') or {}) do
  dropped = dropped + call('ZREM', 'oseq:q:' .. queue, unpack(ids))
  forget_notes(queue, ids)
end
return dropped

-- name: renew allow-oom
-- visibility, JSON {id: token}. Moves by whole tenths of a second, which keeps the token.
local kept = {}
for id, given in pairs(cjson.decode(ARGV[3])) do
  local queue, _, score = holding(id, given)
  if queue then
    call('ZADD', 'oseq:q:' .. queue, whole(score + math.ceil((now + ARGV[2] - score) / 100) * 100), id)
    kept[#kept + 1] = id
  end
end
return kept

-- name: heads no-writes
local heads = {now}
for i = 2, #ARGV do
  local head = call('ZRANGE', 'oseq:q:' .. ARGV[i], 0, 0, 'WITHSCORES')[2]
  heads[i] = head and not paused(ARGV[i]) and head or false  -- nil would cut the reply short
end
return heads

-- name: load_notes no-writes
-- queue, ids... Leaves out a note whose message has gone.
local found = {}
for i = 3, #ARGV do
  local text = call('HGET', 'seqctl:notes:' .. ARGV[2], ARGV[i])
  if text and call('ZSCORE', 'oseq:q:' .. ARGV[2], ARGV[i]) then found[#found + 1] = {ARGV[i], text} end
end
return found

-- name: record_failures allow-oom
-- JSON {id: [token, error]}. Returns the ids whose token holds.
local kept = {}
for id, failure in pairs(cjson.decode(ARGV[2])) do
  local queue, fields = holding(id, failure[1])
  if queue then
    local note = note_of(queue, id)
    note.read_ct, note.in_flight, note.error, note.failed_at = tonumber(fields[2]), false, failure[2], now
    save_note(queue, id, note)
    kept[#kept + 1] = id
  end
end
return kept

-- name: prune_notes allow-oom
-- queue, cursor, count. Returns the next cursor, and how many notes had no message.
local page, gone = call('HSCAN', 'seqctl:notes:' .. ARGV[2], ARGV[3], 'COUNT', ARGV[4]), 0
for i = 1, #page[2], 2 do
  if not call('ZSCORE', 'oseq:q:' .. ARGV[2], page[2][i]) then
    forget_notes(ARGV[2], {page[2][i]})
    gone = gone + 1
  end
end
return {page[1], gone}

-- name: counts no-writes
-- how many hidden messages to look at, queues... For each: the numbers hidden, ready, dead, retrying and held, and for
-- how long its first has been visible. It stops early once it has done enough for one script.
local most, work, counts = tonumber(ARGV[2]), 0, {}
while work < most and #counts < #ARGV - 2 do
  local queue = ARGV[3 + #counts]
  local key, retrying_key, later = 'oseq:q:' .. queue, 'seqctl:retrying:' .. queue, '(' .. whole(now)
  local soonest, held = call('ZRANGE', key, later, '+inf', 'BYSCORE', 'LIMIT', 0, most), 0
  for _, id in ipairs(soonest) do
    local count = tonumber(redis.pcall('HGET', 'oseq:m:' .. id, 'read_ct')) or 0
    local note = count > 0 and note_of(queue, id)
    if note and (note.in_flight or note.read_ct ~= count) then held = held + 1 end
  end
  -- Notes that wait to be pruned are left out only while that is quick.
  local retrying = math.min(call('ZCARD', retrying_key), call('ZCARD', key))
  if retrying <= 4 * most then retrying = call('ZINTERCARD', 2, key, retrying_key) end
  local head = tonumber(call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]) or now
  counts[#counts + 1] = {call('ZCOUNT', key, later, '+inf'), call('ZCOUNT', key, '-inf', whole(now)),
                         call('LLEN', 'oseq:dead:' .. queue) + call('LLEN', 'seqctl:kept:' .. queue), retrying, held,
                         math.max(0, now - math.max(0, head))}
  work = work + #soonest + retrying + 10
end
return counts

-- name: dead_page no-writes
-- queue, start, count, budget. Also returns how many entries have ever been taken out, which shifts the rest.
local kept, start, count, budget = 'seqctl:kept:' .. ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local in_front = call('LLEN', kept)
local page = start < in_front and entries_within(kept, start, count, budget)
  or entries_within('oseq:dead:' .. ARGV[2], start - in_front, count, budget)
return {tonumber(call('HGET', 'seqctl:taken', ARGV[2]) or 0), page}

-- name: dead_tail no-writes
-- queue, count, budget. The last entries, newest first.
local entries, budget = {}, tonumber(ARGV[4])
for _, key in ipairs({'oseq:dead:' .. ARGV[2], 'seqctl:kept:' .. ARGV[2]}) do
  for back = 1, math.min(call('LLEN', key), ARGV[3] - #entries) do
    if budget <= 0 then return entries end
    entries[#entries + 1] = call('LINDEX', key, -back)
    budget = budget - #entries[#entries]
  end
end
return entries

-- name: dead_front no-writes
-- queue, count, budget. The entries that dead_edit will see next.
return entries_within('oseq:dead:' .. ARGV[2], 0, tonumber(ARGV[3]), tonumber(ARGV[4]))

-- name: dead_lock allow-oom
-- queue, holder, whether to keep it. One editor at a time, so that each sees the list once, front to back.
-- Returns 0 if another has it, 1 if this holder has had it all along, and 2 if it is newly taken.
local lock = call('HGET', 'seqctl:editors', ARGV[2])
local expires, holder = string.match(lock or '', '^(%d+) (.*)')
if lock and holder ~= ARGV[3] and tonumber(expires) > now then return 0 end
if ARGV[4] == '1' then
  call('HSET', 'seqctl:editors', ARGV[2], whole(now + 5000) .. ' ' .. ARGV[3])
else
  call('HDEL', 'seqctl:editors', ARGV[2])
end
return holder == ARGV[3] and 1 or 2

-- name: dead_edit allow-oom
-- queue, SHA-1 of the first entries, a letter for each (k keep, d delete, x delete and mark as removed,
-- e replace, q requeue), the queue to send to, then this store's id and a ledger field for each x, a value for each
-- e, and a payload and a delay for each q. Returns 0 if the entries have changed.
-- A list is cheap only at its ends, so entries that stay wait in seqctl:kept until dead_rejoin.
local dead, actions = 'oseq:dead:' .. ARGV[2], ARGV[4]
local entries = call('LRANGE', dead, 0, #actions - 1)
if redis.sha1hex(table.concat(entries)) ~= ARGV[3] then return 0 end
local kept, sends, at = {}, {}, 6
for i = 1, #actions do
  local action = string.sub(actions, i, i)
  if action == 'k' then
    kept[#kept + 1] = entries[i]
  elseif action == 'e' then
    kept[#kept + 1], at = ARGV[at], at + 1
  elseif action == 'x' then
    enter_in_ledger(ARGV[at], ARGV[at + 1], 'removed ')
    at = at + 2
  elseif action == 'q' then
    sends[#sends + 1], at = at, at + 2
  end
end
if #sends > 0 then
  local created_at = whole(now)
  add(ARGV[5], #sends, function(i) return ARGV[sends[i]], whole(now + ARGV[sends[i] + 1]), '0', created_at end)
end
if #kept > 0 then call('RPUSH', 'seqctl:kept:' .. ARGV[2], unpack(kept)) end
call('LTRIM', dead, #actions, -1)
call('HINCRBY', 'seqctl:taken', ARGV[2], #actions - #kept)
return 1

-- name: dead_rejoin allow-oom
-- queue, count. Puts kept entries back in front, moving the shorter part. Returns how many are left to move.
local kept, dead = 'seqctl:kept:' .. ARGV[2], 'oseq:dead:' .. ARGV[2]
for _ = 1, tonumber(ARGV[3]) do
  if call('LLEN', kept) == 0 then return 0 end
  if call('LLEN', dead) == 0 then call('RENAME', kept, dead) return 0 end
  if call('LLEN', dead) < call('LLEN', kept) then
    call('LMOVE', dead, kept, 'LEFT', 'RIGHT')
  else
    call('LMOVE', kept, dead, 'RIGHT', 'LEFT')
  end
end
return 1

-- name: dead_restore
-- A move's batch (empty for an import), whether to add what the ledger has, then for each dead letter: its queue,
-- its JSON, its number, and its origins as in seqctl:copies.
if ARGV[2] ~= '' and call('SISMEMBER', 'seqctl:received', ARGV[2]) == 1 then return 0 end
local event, added = ARGV[2] == '' and 'imported ' or 'moved ', 0
for i = 4, #ARGV, 4 do
  local origins = cjson.decode(ARGV[i + 3])
  local known = ARGV[3] == '0' and call('HGET', 'seqctl:ledger:' .. origins[1][1], origins[1][2])
  if not known or known == 'removed ' then
    call('SADD', 'oseq:queues', ARGV[i])
    call('RPUSH', 'oseq:dead:' .. ARGV[i], ARGV[i + 1])
    call('HSET', 'seqctl:copies', ARGV[i + 2], ARGV[i + 3])
    for _, origin in ipairs(origins) do enter_in_ledger(origin[1], origin[2], event .. ARGV[i + 2]) end
    added = added + 1
  end
end
if ARGV[2] ~= '' then call('SADD', 'seqctl:received', ARGV[2]) end
return added

-- name: mark_imported
-- For each dead letter: its store and its ledger field.
for i = 2, #ARGV, 2 do
  if call('HEXISTS', 'seqctl:ledger:' .. ARGV[i], ARGV[i + 1]) == 0 then
    enter_in_ledger(ARGV[i], ARGV[i + 1], 'imported ')
  end
end

-- name: receive_messages
-- batch, queue, then for each message: payload, visible at, read count, created at
if call('SISMEMBER', 'seqctl:received', ARGV[2]) == 1 then return end
if #ARGV > 3 then
  add(ARGV[3], (#ARGV - 3) / 4, function(i) return unpack(ARGV, 4 * i, 4 * i + 3) end)
end
call('SADD', 'seqctl:received', ARGV[2])

-- name: take_messages allow-oom
-- batch, its entry in seqctl:outbox, queue, how many to pass over, count, budget, whether to take what is in flight.
-- Returns how many it took, left in flight, and made dead letters of.
local outbox, queue, key = 'seqctl:outbox:' .. ARGV[2], ARGV[4], 'oseq:q:' .. ARGV[4]
local budget, taken, left, buried = tonumber(ARGV[7]), 0, 0, 0
local members = call('ZRANGE', key, ARGV[5], ARGV[5] + ARGV[6] - 1, 'WITHSCORES')
for i = 1, #members, 2 do
  local id, score = members[i], tonumber(members[i + 1])
  local fields = redis.pcall('HMGET', 'oseq:m:' .. id, 'queue', 'payload', 'read_ct', 'created_at')
  if fields[1] ~= queue then
    bury(id, queue, 'corrupt: the body of this message is missing or damaged')
    buried = buried + 1
  elseif ARGV[8] == '0' and (tonumber(fields[3]) or 0) > 0 and score > now and score % 2 == 1 then
    left = left + 1
  else
    if taken == 0 then call('HSET', 'seqctl:outbox', ARGV[2], ARGV[3]) end
    -- Its note stays behind, so the reads that it lost with a worker are taken off, or they would count.
    local note = note_of(queue, id)
    local reads = math.max(0, (tonumber(fields[3]) or 0) - note.lost_reads - (note.in_flight and 1 or 0))
    call('RPUSH', outbox, id, fields[2] or '', whole(reads), members[i + 1], fields[4] or '')
    call('ZREM', key, id)
    call('DEL', 'oseq:m:' .. id)
    forget_notes(queue, {id})
    taken, budget = taken + 1, budget - #(fields[2] or '')
    if budget <= 0 then break end
  end
end
return {taken, left, buried}

-- name: take_dead allow-oom
-- batch, its entry in seqctl:outbox, queue, count, budget. Returns how many it took.
local kept = 'seqctl:kept:' .. ARGV[4]
local key = call('EXISTS', kept) == 1 and kept or 'oseq:dead:' .. ARGV[4]
local entries = entries_within(key, 0, tonumber(ARGV[5]), tonumber(ARGV[6]))
if #entries > 0 then
  call('HSET', 'seqctl:outbox', ARGV[2], ARGV[3])
  call('RPUSH', 'seqctl:outbox:' .. ARGV[2], unpack(entries))
  call('LTRIM', key, #entries, -1)
  call('HINCRBY', 'seqctl:taken', ARGV[4], #entries)
end
return #entries

-- name: load_batch no-writes
return {call('HGET', 'seqctl:outbox', ARGV[2]), call('LRANGE', 'seqctl:outbox:' .. ARGV[2], 0, -1)}

-- name: finish_batch allow-oom
-- batch. Returns its entry in seqctl:outbox, and the length of its list.
local result = {call('HGET', 'seqctl:outbox', ARGV[2]), call('LLEN', 'seqctl:outbox:' .. ARGV[2])}
call('HDEL', 'seqctl:outbox', ARGV[2])
call('DEL', 'seqctl:outbox:' .. ARGV[2])
return result

-- name: note_row_failures allow-oom
-- For each queue: its name, and whether its consumer marks rows as failed.
for i = 2, #ARGV, 2 do call(ARGV[i + 1] == '1' and 'SADD' or 'SREM', 'seqctl:fails_rows', ARGV[i]) end

-- name: pause allow-oom
-- queue, length (0: until resumed), reason
call('HSET', 'seqctl:pauses', ARGV[2], (ARGV[3] == '0' and '0' or whole(now + ARGV[3])) .. ' ' .. ARGV[4])

-- name: resume allow-oom
local was_paused = paused(ARGV[2])
call('HDEL', 'seqctl:pauses', ARGV[2])
redis.pcall('PUBLISH', 'seqctl:wake', '')
return was_paused and 1 or 0
