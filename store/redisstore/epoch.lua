-- One store's epoch check or heartbeat, on the marker KEYS[1]. heartbeat.go describes
-- the arguments and the replies, and doc.go the marker's fields.
local key, call = KEYS[1], redis.call
local name, epoch, stamp, acked, evictions = unpack(ARGV, 1, 5)
local lifetime, silence, survivorPause, maxClockStep = 30 * 24 * 3600 * 1000, 10000, 1000, 1000
local largeFleet, reviewDelay = 32, 20

local function info(...)
  local text = redis.pcall('INFO', ...)
  return type(text) == 'string' and text or ''
end

local function valueIn(text, label)
  local _, last = text:find(label, 1, true)
  return last and text:sub(last + 1, last + 40):match('^%w+') or false
end

-- Stores may differ in whether they may run INFO, so an unknown value differs from nothing.
local function differ(a, b) return a and b and a ~= b end

local function later(a, b) return b and tonumber(b) > tonumber(a) and b or a end

-- Returns whether the server is full. That stops a script only at a first write
-- that takes memory, and PEXPIRE takes none.
local function write(...)
  if type(redis.pcall('HSET', key, ...)) ~= 'table' then return false end
  call('PEXPIRE', key, lifetime)
  return call('HSET', key, ...) and true
end

local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

if #ARGV == 5 then -- the epoch check
  local marked, last, inspected, replid, evicted =
    unpack(call('HMGET', key, 'epoch', '#' .. name, 'inspected', 'replid', 'evicted'))
  if marked ~= epoch or not last or tonumber(last) < tonumber(acked) then return 0 end
  -- INFO costs more than a claim, and no restart or failover fits in a millisecond.
  local tick = time[1] .. time[2]:sub(1, -4)
  if replid and (tick ~= inspected or evictions == 'always') then
    local text = evictions == 'ignore' and info('replication') or info('replication', 'stats')
    if differ(replid, valueIn(text, 'master_replid:')) or differ(evicted, valueIn(text, '\nevicted_keys:')) then return 0 end
    inspected = text ~= '' and tick
  end
  write('#' .. name, later(stamp, last), 'inspected', inspected or '')
  return now
end

local deadline, status, doubt, newEpoch, pause, inheritedAge, lastClock, elapsed, wall, rev,
  oldEpoch, oldRev, oldRoster, seen, kept = unpack(ARGV, 6)
if now > tonumber(deadline) then return {now} end -- The store decides whether the clock has jumped.

-- m is the fields that have been read. set changes it, and the end of the script writes the changes.
local m, changed = {}, {}
local fields = {'epoch', 'cause', 'run', 'replid', 'evicted', 'at', 'wall', 'clock', 'age', 'pause', 'due', 'lost', 'rev',
  'size', 'seen', 'kept', 'stale', '?' .. name, '#' .. name}
local values = call('HMGET', key, unpack(fields))
for i, field in ipairs(fields) do m[field] = values[i] end
local function set(field, value)
  if m[field] ~= value then m[field], changed[field] = value, true end
end
local function number(field) return tonumber(m[field] or 0) end

local text = info('server', 'replication', 'stats')
local run, replid = valueIn(text, '\nrun_id:'), valueIn(text, 'master_replid:')
local evicted = valueIn(text, '\nevicted_keys:')

-- Returns why the server may have lost records since the epoch began, or nil. It changes nothing.
local function lossCause()
  if not m.epoch then return 'emptied' end
  local same, gap = m.epoch == epoch, now - number('at')
  if differ(m.run, run) or not run and doubt == 'replaced' and (same or epoch == '') then return 'replaced' end
  if evictions ~= 'ignore' and differ(m.evicted, evicted) then return 'evicted' end
  -- A master also gets a new ID when its first replica comes or its last has gone. It
  -- then has no second ID, which a promoted server keeps for an hour.
  if differ(m.replid, replid) and (gap > silence or (valueIn(text, 'master_replid2:') or ''):find('[^0]')) then return 'replaced' end
  if doubt == 'clock' and (same or gap > maxClockStep) then return 'clock' end
  if epoch == '' and gap > silence and gap - (wall - number('wall')) > silence then return 'clock' end
  -- A store's stamp goes only when it has been silent.
  local silent = not m['#' .. name] and number('clock') >= lastClock + silence
  if same and number('#' .. name) < tonumber(acked) and not silent then return 'rewound' end
  local unawaited = same and status == 'restoring' and not m['?' .. name] or not same and epoch ~= '' and status ~= 'left'
  if m.lost and unawaited then return 'late' end
end

local names
local function loadMembers()
  if names then return end
  names = {}
  local all = call('HGETALL', key)
  for i = 1, #all, 2 do
    if not changed[all[i]] then m[all[i]] = all[i + 1] end
  end
  for field in pairs(m) do
    if field:sub(1, 1) == '?' then names[#names + 1] = field:sub(2) end
  end
end
local function standingOf(who) return m['?' .. who] or 'left' end
local function isAwaited(who) return standingOf(who) == 'awaited' or standingOf(who) == 'inherited' end
local function place(who, standing, heard)
  if names and m['?' .. who] == nil then names[#names + 1] = who end
  if (standingOf(who) == 'left') ~= ((standing or 'left') == 'left') then set('stale', 1) end
  set('?' .. who, standing)
  set('@' .. who, heard)
  if standingOf(who) == 'left' then set('#' .. who, false) end
end

local function beginEpoch(cause)
  loadMembers()
  for _, who in ipairs(names) do
    place(who, standingOf(who) == 'left' and 'left' or 'inherited', 0)
    if cause == 'evicted' then set('#' .. who, false) end
  end
  local start = {
    copyEpoch = m.epoch, copyRev = m.rev, seen = m.epoch and math.min(m.at - now, 0) or -lifetime,
    unseen = m.epoch and 0 or -inheritedAge, survivor = false, kept = false, lost = false, merged = false, due = 0,
    epoch = newEpoch, cause = cause, pause = pause, clock = 0, age = 0, at = now, run = false, replid = false, evicted = false,
  }
  for field, value in pairs(start) do set(field, value) end
end

-- Takes in what a store knows from before the epoch: who else was there, and until when.
local function takeReport()
  if oldEpoch == '' then return end
  set('survivor', 1)
  set('seen', math.max(number('seen'), tonumber(seen)))
  set('kept', later(m.kept or kept, kept))
  local report = oldEpoch .. ' ' .. oldRev .. ' ' .. oldRoster
  if report == call('HGET', key, 'merged') then return end -- Most stores know the same.
  loadMembers()
  set('merged', report)
  for who in oldRoster:gmatch('%S+') do
    if not m['?' .. who] or m['?' .. who] == 'inherited' then place(who, 'awaited', 0) end
  end
  if oldEpoch == m.copyEpoch and tonumber(oldRev) > number('copyRev') then -- The rest have left since the copy was made.
    for _, who in ipairs(names) do
      if standingOf(who) == 'inherited' then place(who, false, false) end
    end
  end
end

-- Drops the stores that have been silent, and opens the epoch if none is awaited.
local function review()
  local clock, awaited, roster = number('clock'), false, {}
  local due = clock + silence
  for _, who in ipairs(names) do
    if m['?' .. who] and (clock >= number('@' .. who) + silence or m.lost and standingOf(who) == 'left') then
      if isAwaited(who) then
        set('seen', math.max(number('seen'), 0))
        set('kept', m.seen)
      end
      place(who, false, false)
    elseif standingOf(who) ~= 'left' then
      roster[#roster + 1], due, awaited = who, math.min(due, number('@' .. who) + silence), awaited or isAwaited(who)
    end
  end
  if m.survivor then set('pause', math.min(number('pause'), survivorPause)) end
  if not m.lost and not awaited and clock >= number('pause') then
    set('lost', m.survivor and m.seen or math.max(number('seen'), number('unseen')))
  end
  set('due', clock < number('pause') and number('pause') or due)
  set('size', #roster)
  if m.stale then
    set('stale', false)
    table.sort(roster)
    set('roster', table.concat(roster, ' '))
    set('rev', number('rev') + 1)
  end
end

local cause = lossCause()
if cause then beginEpoch(cause) end
local same = m.epoch == epoch
set('run', run or m.run)
set('replid', replid or m.replid)
set('evicted', m.evicted or evicted)
set('age', number('age') + math.max(now - m.at, 0))
set('at', now)
set('wall', wall)
if same then set('clock', math.max(number('clock'), lastClock + elapsed)) end

local standing = status == 'left' and 'left' or 'ready'
if not m.lost and (not same or status == 'restoring') then standing = 'awaited' end
if standing ~= standingOf(name) then
  if not m.lost and standing ~= 'awaited' then takeReport() end
  place(name, standing, m.clock)
  -- A review reads the whole marker, so the changes of a large fleet share one.
  set('due', math.min(number('due'), number('clock') + (number('size') > largeFleet and reviewDelay or 0)))
end
if standing ~= 'left' then set('@' .. name, m.clock) end
if number('clock') >= number('due') then
  loadMembers()
  review()
end
if standing ~= 'left' and same then set('#' .. name, later(stamp, m['#' .. name])) end

local full, pending = false, {'at', now}
for field in pairs(changed) do
  if #pending >= 1000 then
    full, pending = write(unpack(pending)) or full, {'at', now}
  end
  if m[field] then
    table.insert(pending, field)
    table.insert(pending, m[field])
  else
    call('HDEL', key, field)
  end
end
full = write(unpack(pending)) or full
if names then call('PEXPIRE', key, lifetime) end

local roster = (not same or number('rev') ~= tonumber(rev)) and (m.roster or call('HGET', key, 'roster')) or ''
return {now, m.epoch, m.cause, standing, number('#' .. name), number('clock'), math.max(number('pause') - number('clock'), 0),
  m.lost and 1 or 0, math.max(number('age') - number('lost'), 0), full and 1 or 0, number('rev'), roster,
  math.max(number('age') - math.min(number('kept'), number('lost')), 0)}
