-- Format 1. network.py says what each procedure's arguments and rows mean. An absent value is `false`.
-- Redis undoes nothing, so a procedure makes all its checks before its first write.
-- Owners stay strings, since Lua's numbers would round them.

local prefix, call, procedures = ARGV[1], redis.call, {}
local time = call('TIME')
local now = time[1] + time[2] / 1e6
local ESCAPES = {[':'] = '%3A', ['%'] = '%25'}

local function key(...)
    local parts = {...}
    for i, part in ipairs(parts) do parts[i] = string.gsub(part, '[:%%]', ESCAPES) end
    return prefix .. ':' .. table.concat(parts, ':')
end

local function read(id)
    if not id then return end
    local r = {id = id, key = key('run', id)}
    r.tenant, r.run_id, r.session, r.turn, r.user, r.root, r.target, r.status, r.created, r.owner, r.lease_ends, r.stop =
        unpack(call('HMGET', r.key, 'tenant', 'run_id', 'session', 'turn', 'user', 'root', 'target', 'status',
            'created', 'owner', 'lease_ends', 'stop'))
    r.live = r.lease_ends and tonumber(r.lease_ends) > now
    r.shown = r.status == 'running' and not r.live and 'crashed' or r.status
    return r
end

local function find(tenant, run_id) return read(call('HGET', key('ids', tenant), run_id)) end

local function info(r)
    return {r.id, r.tenant, r.run_id, r.session, r.turn, r.user, r.root, r.target, r.shown, r.created}
end

local function stored(r, after)
    local row = info(r)
    row[11], row[12] = call('LRANGE', key('journal', r.id), after, -1), call('LRANGE', key('inbox', r.id), 0, -1)
    return row
end

local function shared_key(r, name)
    return key('shared', r.tenant, string.sub(name, 1, 5) == 'user:' and r.user or '')
end

local function extend_lease(id, lease) call('HSET', key('run', id), 'lease_ends', now + lease) end

-- After this nothing renews the lease.
local function let_go(r)
    if r.lease_ends then
        call('HDEL', key('owners'), r.owner)
        call('HDEL', r.key, 'lease_ends', 'stop')
    end
end

local function write(r, taking, place, owner, lease, records, status, due, names, values)
    -- A full server refuses a script only at its first write, and only if that one takes memory.
    call('RPUSH', key('journal', r.id), records)
    -- This tells a second sending from a rival's, even after the run has moved on.
    call('HSET', r.key, 'owner', owner, 'last:' .. owner, place)
    for i, name in ipairs(names or {}) do
        if values[i] then call('HSET', shared_key(r, name), name, values[i]) else call('HDEL', shared_key(r, name), name) end
    end
    if taking or status then
        let_go(r)
        call('HSET', r.key, 'status', status or 'running')
        if r.run_id then
            if r.status then call('ZREM', key('status', r.tenant, r.status), r.id) end
            call('ZADD', key('status', r.tenant, status or 'running'), r.id, r.id)
        end
        if due then call('ZADD', key('due', r.root), due, r.id) else call('ZREM', key('due', r.root), r.id) end
    end
    if not status and (taking or r.lease_ends) then
        if taking then call('HSET', key('owners'), owner, r.id) end
        extend_lease(r.id, lease)
    end
end

local function has_written(id, owner, place)
    local last = id and call('HGET', key('run', id), 'last:' .. owner)
    return last and tonumber(last) >= tonumber(place)
end

-- The sorted sets that list runs, or first turns: the tenant's and the user's.
local function listings(kind, r) return {key(kind, r.tenant), r.user and key(kind, r.tenant, r.user) or nil} end

function procedures.create_run(tenant, run_id, session, turn, user, root, target, created, owner, ...)
    local turns = key('session', tenant, session)
    if has_written(call('LINDEX', turns, turn), owner, 0) then return {{'0'}} end
    if run_id and call('HEXISTS', key('ids', tenant), run_id) == 1 then return {{'exists'}} end
    if call('LLEN', turns) ~= tonumber(turn) then return {{'turn taken'}} end
    local id = string.format('%d', call('INCR', key('serial')))
    local r = {tenant = tenant, run_id = run_id, session = session, turn = turn, user = user, root = root,
        target = target, created = created}
    local fields = {}
    for name, value in pairs(r) do
        if value then fields[#fields + 1], fields[#fields + 2] = name, value end
    end
    r.id, r.key = id, key('run', id)
    call('HSET', r.key, unpack(fields))
    call('RPUSH', turns, id)
    if run_id then
        call('HSET', key('ids', tenant), run_id, id)
        for _, listing in ipairs(listings('runs', r)) do call('ZADD', listing, id, id) end
    end
    if turn == '0' then
        call('SADD', key('tenants'), tenant)
        for _, listing in ipairs(listings('sessions', r)) do call('ZADD', listing, id, id) end
    end
    write(r, true, 0, owner, ...)
    return {{'0'}}
end

function procedures.continue_run(claiming, tenant, run_id, place, inbox_size, expected_names, expected, owner, ...)
    local r = find(tenant, run_id)
    if not r then return {{claiming and 'missing' or 'lost'}} end
    local size = tostring(call('LLEN', key('inbox', r.id)))
    if call('LLEN', key('journal', r.id)) ~= tonumber(place) then
        return {{has_written(r.id, owner, place) and size or claiming and 'busy' or 'lost'}}
    end
    if claiming and r.live then return {{'busy'}} end
    if not claiming and (r.owner ~= owner or r.status ~= 'running') then return {{'lost'}} end
    local holds = not inbox_size or inbox_size == size
    for i, name in ipairs(expected_names or {}) do
        holds = holds and call('HGET', shared_key(r, name), name) == expected[i]
    end
    if not holds then return {{claiming and 'busy' or 'unmet'}} end
    write(r, claiming, place, owner, ...)
    return {{size}}
end

function procedures.renew(owners, lease)
    for _, owner in ipairs(owners) do
        local id = call('HGET', key('owners'), owner)
        if id then extend_lease(id, lease) end
    end
end

function procedures.release(owner)
    local r = read(call('HGET', key('owners'), owner))
    if r then let_go(r) end
end

function procedures.load_run(tenant, run_id, after)
    local r = find(tenant, run_id)
    return {r and stored(r, after)}
end

local function turns_of(tenant, session) return call('LRANGE', key('session', tenant, session), 0, -1) end

function procedures.load_session(tenant, session, before)
    local rows = {}
    for i, id in ipairs(turns_of(tenant, session)) do
        if before and i > tonumber(before) then break end
        rows[i] = stored(read(id), 0)
    end
    return rows
end

function procedures.post(tenant, run_id, message, token)
    local r = find(tenant, run_id)
    if not r then return {{'missing'}} end
    if call('HEXISTS', r.key, 'post:' .. token) == 0 then
        if r.status == 'completed' or r.status == 'abandoned' then return {{'finished'}} end
        call('RPUSH', key('inbox', r.id), message)
        call('HSET', r.key, 'post:' .. token, '')
    end
    return {{'posted'}}
end

function procedures.list_runs(tenant, first_turns, status, session, user, before, limit)
    local rows = {}
    local function is_full_after(id)
        local r = read(id)
        if (first_turns or r.run_id) and (not status or r.shown == status) and (not user or r.user == user) then
            rows[#rows + 1] = info(r)
        end
        return #rows == tonumber(limit)
    end
    if session then
        local ids = turns_of(tenant, session)
        for i = #ids, 1, -1 do
            if (not before or tonumber(ids[i]) < tonumber(before)) and is_full_after(ids[i]) then break end
        end
        return rows
    end
    local all = listings(first_turns and 'sessions' or 'runs', {tenant = tenant, user = user})
    local listing = all[#all]
    if status then
        local by_status = key('status', tenant, status == 'crashed' and 'running' or status)
        if call('ZCARD', by_status) < call('ZCARD', listing) then listing = by_status end
    end
    repeat
        local ids = call('ZREVRANGEBYSCORE', listing, '(' .. (before or '+inf'), '-inf', 'LIMIT', 0, 100)
        for _, id in ipairs(ids) do
            if is_full_after(id) then return rows end
        end
        before = ids[#ids]
    until not before
    return rows
end

function procedures.shared_state(tenant, user)
    local rows = {}
    for _, holder in ipairs({'', user or nil}) do
        local flat = call('HGETALL', key('shared', tenant, holder))
        for i = 1, #flat, 2 do rows[#rows + 1] = {flat[i], flat[i + 1]} end
    end
    return rows
end

function procedures.request_stop(tenant, run_id, when)
    local r = find(tenant, run_id)
    if not r then return {{'missing'}} end
    if not r.live then return {{'idle'}} end
    if r.stop and r.stop ~= when then when = (r.stop == 'now' or when == 'now') and 'now' or 'safe_point' end
    call('HSET', r.key, 'stop', when)
    return {{'asked'}}
end

function procedures.stop_requests(owners)
    local rows, by_owner = {}, key('owners')
    for _, owner in ipairs(owners) do
        local id = call('HGET', by_owner, owner)
        local when = id and call('HGET', key('run', id), 'stop')
        if when then rows[#rows + 1] = {owner, when} end
    end
    return rows
end

function procedures.due_runs(root)
    local rows = {}
    for _, id in ipairs(call('ZRANGEBYSCORE', key('due', root), '-inf', now)) do
        local r = read(id)
        if not r.live then rows[#rows + 1] = info(r) end
    end
    return rows
end

function procedures.tenants()
    local rows = {}
    for i, tenant in ipairs(call('SMEMBERS', key('tenants'))) do rows[i] = {tenant} end
    return rows
end

function procedures.save_file(tenant, session, user, name, media_type, data, token)
    local file = key('file', tenant, session, user, name)
    local version = call('HGET', file, 'key:' .. token)
    if not version then
        version = call('HINCRBY', file, 'versions', 1)
        call('HSET', file, 'key:' .. token, version, 'type:' .. version, media_type, 'data:' .. version, data)
        call('SADD', key('folder', tenant, session, user), name)
        call('SADD', key('folders-of-session', tenant, session), user)
        call('SADD', key('folders-of-user', tenant, user), session)
    end
    return {{version}}
end

function procedures.load_file(tenant, session, user, name, version)
    local file = key('file', tenant, session, user, name)
    version = version or call('HGET', file, 'versions') or 0
    local media_type, data = unpack(call('HMGET', file, 'type:' .. version, 'data:' .. version))
    if data then return {{version, media_type, data}} end
end

function procedures.list_files(tenant, session, user)
    local rows = {}
    for _, name in ipairs(call('SMEMBERS', key('folder', tenant, session, user))) do
        local file = key('file', tenant, session, user, name)
        for v = 1, tonumber(call('HGET', file, 'versions')) do
            rows[#rows + 1] = {name, v, call('HGET', file, 'type:' .. v), call('HSTRLEN', file, 'data:' .. v)}
        end
    end
    return rows
end

function procedures.delete_file(tenant, session, user, name)
    local folder = key('folder', tenant, session, user)
    call('DEL', key('file', tenant, session, user, name))
    call('SREM', folder, name)
    if call('EXISTS', folder) == 0 then
        call('SREM', key('folders-of-session', tenant, session), user)
        call('SREM', key('folders-of-user', tenant, user), session)
    end
end

local function delete_folder(tenant, session, user)
    for _, name in ipairs(call('SMEMBERS', key('folder', tenant, session, user))) do
        procedures.delete_file(tenant, session, user, name)
    end
end

-- What is left is a turn with no id and no batches.
local function empty(r)
    let_go(r)
    call('DEL', key('journal', r.id), key('inbox', r.id))
    call('ZREM', key('due', r.root), r.id)
    if r.run_id then
        call('HDEL', r.key, 'run_id')
        call('HDEL', key('ids', r.tenant), r.run_id)
        call('ZREM', key('status', r.tenant, r.status), r.id)
        for _, listing in ipairs(listings('runs', r)) do call('ZREM', listing, r.id) end
    end
end

-- Returns a session that is in use, and then deletes nothing.
local function delete_sessions(tenant, sessions)
    local runs = {}
    for _, session in ipairs(sessions) do
        for _, id in ipairs(turns_of(tenant, session)) do
            runs[#runs + 1] = read(id)
            if runs[#runs].live then return {{session}} end
        end
    end
    for _, r in ipairs(runs) do
        empty(r)
        call('DEL', r.key)
        for _, listing in ipairs(listings('sessions', r)) do call('ZREM', listing, r.id) end
    end
    for _, session in ipairs(sessions) do
        call('DEL', key('session', tenant, session))
        for _, user in ipairs(call('SMEMBERS', key('folders-of-session', tenant, session))) do
            delete_folder(tenant, session, user)
        end
    end
    if call('EXISTS', key('sessions', tenant)) == 0 then call('SREM', key('tenants'), tenant) end
end

function procedures.delete_session(tenant, session, turns)
    if turns and call('LLEN', key('session', tenant, session)) ~= tonumber(turns) then return {{session}} end
    return delete_sessions(tenant, {session})
end

function procedures.delete_user(tenant, user)
    local sessions = {}
    for i, id in ipairs(call('ZRANGE', key('sessions', tenant, user), 0, -1)) do sessions[i] = read(id).session end
    local busy = delete_sessions(tenant, sessions)
    if busy then return busy end
    call('DEL', key('shared', tenant, user))
    for _, session in ipairs(call('SMEMBERS', key('folders-of-user', tenant, user))) do
        delete_folder(tenant, session, user)
    end
end

function procedures.prune(tenant, run_id, session, turn, kept, delete_if_alone)
    local r = find(tenant, run_id)
    if not r or r.session ~= session or r.turn ~= turn then return end
    empty(r)
    call('RPUSH', key('journal', r.id), kept)
    if delete_if_alone then procedures.delete_session(tenant, session, 1) end
    return {{'pruned'}}
end

local arguments, next_value = {}, 4
local into = arguments
for mark in string.gmatch(ARGV[3], '.') do
    if mark == '[' then
        into = {}
        arguments[#arguments + 1] = into
    elseif mark == ']' then
        into = arguments
    elseif mark == '-' then
        into[#into + 1] = false
    else
        into[#into + 1], next_value = ARGV[next_value], next_value + 1
    end
end
return procedures[ARGV[2]](unpack(arguments))
