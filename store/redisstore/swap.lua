-- Replaces each of KEYS whose value is absent or starts with the expected head.
-- ARGV[1] is the type to write, "string" or "hash". Three arguments follow for
-- each key: the expected head, the new value, and its lifetime in milliseconds.
-- Returns the positions of the keys that were left alone.
local call, try = redis.call, redis.pcall
local plain, refused = ARGV[1] == 'string', {}

for i = 1, #KEYS do
  local key, value, ttl = KEYS[i], ARGV[3 * i], ARGV[3 * i + 1]
  local head = try('GETRANGE', key, '0', '24')
  if head == ARGV[3 * i - 1] or (head == '' and call('EXISTS', key) == 0) then
    -- A full server stops a script only at a first write that takes memory.
    -- PEXPIRE and DEL take none, so calls that have run can still be saved.
    if not plain then
      call('DEL', key)
      call('HSET', key, 'v', value)
      call('PEXPIRE', key, ttl)
    elseif try('SET', key, value, 'PX', ttl).err then
      call('PEXPIRE', key, ttl)
      call('SET', key, value, 'PX', ttl)
    end
  else
    refused[#refused + 1] = i
  end
end
return refused
