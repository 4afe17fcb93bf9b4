-- Replaces each of KEYS whose value is absent or starts with the expected head.
-- ARGV[1] is the type to write, "string" or "hash". Three arguments follow for
-- each key: the expected head, the new value, and its lifetime in milliseconds.
-- A head is 25 bytes, or 27 to include a claim's granted bit.
-- Returns the positions of the keys that were left alone.
local call, try = redis.call, redis.pcall
local plain, refused = ARGV[1] == 'string', {}

-- Reports whether a large answer leaves an eighth of the memory for everybody
-- else. A server that evicts is always nearly full, and makes its own room.
local function fits(size)
  local info = try('INFO', 'memory')
  if type(info) ~= 'string' or not info:find('maxmemory_policy:noeviction') then
    return true
  end
  local function bytes(name) return tonumber(info:match('\n' .. name .. ':(%d+)')) or 0 end
  local limit = bytes('maxmemory')
  return limit == 0 or bytes('used_memory') - bytes('mem_not_counted_for_evict') + size <= limit * 7 / 8
end

for i = 1, #KEYS do
  local key, expected, value, ttl = KEYS[i], ARGV[3 * i - 1], ARGV[3 * i], ARGV[3 * i + 1]
  local head = try('GETRANGE', key, '0', #expected == 27 and '26' or '24')
  if head == expected or (head == '' and call('EXISTS', key) == 0) then
    -- A full server stops a script only at a first write that takes memory.
    -- PEXPIRE and DEL take none, so a small answer can still be saved.
    if not plain then
      if not fits(#value) then
        return redis.error_reply('OOM a large answer would leave less than an eighth of maxmemory free')
      end
      -- Where INFO is forbidden, this first write lets a full server refuse. It
      -- changes no claim, since a claim is of another type.
      local first = try('HSET', key, 'v', '')
      if type(first) == 'table' and not first.err:find('WRONGTYPE') then
        return first
      end
      call('DEL', key)
      call('HSET', key, 'v', value)
      call('PEXPIRE', key, ttl)
    elseif try('SET', key, value, 'PX', ttl).err then
      call('PEXPIRE', key, ttl)
      call('SET', key, value, 'PX', ttl)
    end
  elseif type(head) == 'table' and not head.err:find('WRONGTYPE') then
    return head -- Only a hash, which is an answer, may fail to be read.
  else
    refused[#refused + 1] = i
  end
end
return refused
