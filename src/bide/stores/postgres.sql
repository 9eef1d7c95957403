-- Format 1. The at sign stands for the schema. network.py says what each procedure's arguments and rows mean.

CREATE TABLE @.runs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant text NOT NULL, run_id text, session_id text NOT NULL, turn int NOT NULL, user_id text,
    root text NOT NULL, target text, status text NOT NULL, created float8 NOT NULL,
    owner bigint NOT NULL,
    lease_ends timestamptz,  -- Null once the owner has let go, and then nothing renews it.
    stop text,
    due float8,  -- From when on it should be picked up, if it has no live owner.
    batches int NOT NULL DEFAULT 0, inbox_size int NOT NULL DEFAULT 0,
    UNIQUE (run_id, tenant), UNIQUE (session_id, tenant, turn)
) WITH (fillfactor = 90);
CREATE INDEX ON @.runs (tenant, id) WHERE id > 0;  -- Only a listing says so, which keeps other plans off this index.
CREATE INDEX ON @.runs (status, tenant, id);
CREATE INDEX ON @.runs (user_id, tenant, id) WHERE user_id IS NOT NULL;
CREATE INDEX ON @.runs (owner) WHERE status = 'running';
CREATE INDEX ON @.runs (root, due) WHERE due IS NOT NULL;

-- A batch's owner tells a second sending from a rival's, even after the run has moved on.
CREATE TABLE @.journal (run bigint, place int, owner bigint NOT NULL, records bytea NOT NULL, PRIMARY KEY (run, place));
CREATE TABLE @.inbox (run bigint, place int, token bigint NOT NULL, message bytea NOT NULL, PRIMARY KEY (run, place));

-- An index entry holds about 2,700 bytes, hence the hashes.
CREATE TABLE @.shared (tenant text NOT NULL, holder text NOT NULL, key bytea NOT NULL, value bytea NOT NULL,
    digest bytea NOT NULL, PRIMARY KEY (tenant, holder, digest));
CREATE TABLE @.files (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant text NOT NULL, session_id text NOT NULL, user_id text NOT NULL, name text NOT NULL, version int NOT NULL,
    key bytea NOT NULL, media_type text NOT NULL, data bytea NOT NULL
);
CREATE INDEX ON @.files (session_id, tenant, hashtext(user_id), hashtext(name));
CREATE INDEX ON @.files (user_id, tenant) WHERE user_id != '';

CREATE FUNCTION @.is_live(lease_ends timestamptz) RETURNS bool LANGUAGE sql STABLE AS $$
    SELECT coalesce(lease_ends > now(), false)
$$;

CREATE VIEW @.listing AS
SELECT id, tenant, run_id, session_id, turn, user_id, root, target,
    CASE WHEN status = 'running' AND NOT @.is_live(lease_ends) THEN 'crashed' ELSE status END AS status,
    created, status AS stored_status, due
FROM @.runs;

CREATE TYPE @.stored_run AS (
    id bigint, tenant text, run_id text, session_id text, turn int, user_id text, root text, target text, status text,
    created float8, batches bytea[], inbox bytea[]
);

CREATE FUNCTION @.holder_of(key bytea, user_id text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN substr(key, 1, 5) = 'user:' THEN coalesce(user_id, '') ELSE '' END
$$;

-- For what may have no row to lock yet.
CREATE FUNCTION @.lock_name(VARIADIC name text[]) RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(hashtextextended('@' || name::text, 0))
$$;

CREATE FUNCTION @.lock_shared(_tenant text, _user text, _keys bytea[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @.lock_name(_tenant, holder)
    FROM (SELECT DISTINCT @.holder_of(key, _user) AS holder FROM unnest(_keys) key ORDER BY 1) holders;
END $$;

CREATE FUNCTION @.share(_tenant text, _user text, _keys bytea[], _values bytea[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    FOR i IN 1 .. cardinality(_keys) LOOP
        IF _values[i] IS NULL THEN
            DELETE FROM @.shared
            WHERE tenant = _tenant AND holder = @.holder_of(_keys[i], _user) AND digest = sha256(_keys[i]);
        ELSE
            INSERT INTO @.shared VALUES (_tenant, @.holder_of(_keys[i], _user), _keys[i], _values[i], sha256(_keys[i]))
            ON CONFLICT (tenant, holder, digest) DO UPDATE SET value = excluded.value;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION @.create_run(
    _tenant text, _run text, _session text, _turn int, _user text, _root text, _target text, _created float8,
    _owner bigint, _lease float8, _records bytea, _status text, _due float8, _keys bytea[], _values bytea[]
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _id bigint;
BEGIN
    IF _turn > 0 THEN  -- The first turn stands for the session, which must not be deleted meanwhile.
        PERFORM FROM @.runs WHERE session_id = _session AND tenant = _tenant AND turn = 0 FOR KEY SHARE;
        IF FOUND THEN
            PERFORM FROM @.runs WHERE session_id = _session AND tenant = _tenant AND turn = _turn - 1;
        END IF;
    END IF;
    IF _turn = 0 OR FOUND THEN
        INSERT INTO @.runs (
            tenant, run_id, session_id, turn, user_id, root, target, status, created, owner, lease_ends, due, batches
        ) VALUES (
            _tenant, _run, _session, _turn, _user, _root, _target, coalesce(_status, 'running'), _created, _owner,
            CASE WHEN _status IS NULL THEN clock_timestamp() + make_interval(secs => _lease) END, _due, 1
        ) ON CONFLICT DO NOTHING RETURNING id INTO _id;
    END IF;
    IF _id IS NULL THEN
        RETURN CASE
            WHEN EXISTS (
                SELECT FROM @.runs r JOIN @.journal j ON j.run = r.id AND j.place = 0
                WHERE session_id = _session AND tenant = _tenant AND turn = _turn AND j.owner = _owner
            ) THEN '0'
            WHEN EXISTS (SELECT FROM @.runs WHERE run_id = _run AND tenant = _tenant) THEN 'exists'
            ELSE 'turn taken'
        END;
    END IF;
    INSERT INTO @.journal VALUES (_id, 0, _owner, _records);
    IF _keys IS NOT NULL THEN
        PERFORM @.lock_shared(_tenant, _user, _keys);
        PERFORM @.share(_tenant, _user, _keys, _values);
    END IF;
    RETURN '0';
END $$;

CREATE FUNCTION @.continue_run(
    _claiming bool, _tenant text, _run text, _place int, _inbox_size int, _expected_keys bytea[], _expected bytea[],
    _owner bigint, _lease float8, _records bytea, _status text, _due float8, _keys bytea[], _values bytea[]
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    r @.runs;
    _refusal text := CASE WHEN _claiming THEN 'busy' ELSE 'lost' END;
BEGIN
    SELECT * INTO r FROM @.runs WHERE run_id = _run AND tenant = _tenant FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN CASE WHEN _claiming THEN 'missing' ELSE 'lost' END;
    ELSIF _place != r.batches THEN
        PERFORM FROM @.journal WHERE run = r.id AND place = _place AND owner = _owner;
        RETURN CASE WHEN FOUND THEN r.inbox_size::text ELSE _refusal END;
    ELSIF (CASE WHEN _claiming THEN @.is_live(r.lease_ends) ELSE r.owner != _owner OR r.status != 'running' END) THEN
        RETURN _refusal;
    END IF;
    _refusal := CASE WHEN _claiming THEN 'busy' ELSE 'unmet' END;
    IF _inbox_size != r.inbox_size THEN
        RETURN _refusal;
    END IF;
    IF _keys IS NOT NULL OR _expected_keys IS NOT NULL THEN
        PERFORM @.lock_shared(_tenant, r.user_id, _keys || _expected_keys);
        PERFORM FROM unnest(_expected_keys, _expected) e (key, value) WHERE e.value IS DISTINCT FROM (
            SELECT s.value FROM @.shared s
            WHERE tenant = _tenant AND holder = @.holder_of(e.key, r.user_id) AND digest = sha256(e.key)
        );
        IF FOUND THEN
            RETURN _refusal;
        END IF;
        PERFORM @.share(_tenant, r.user_id, coalesce(_keys, '{}'), _values);
    END IF;
    INSERT INTO @.journal VALUES (r.id, _place, _owner, _records);
    UPDATE @.runs SET
        batches = _place + 1, owner = _owner, status = coalesce(_status, 'running'), due = _due,
        stop = CASE WHEN NOT _claiming THEN stop END,
        lease_ends = CASE WHEN _status IS NULL AND (_claiming OR lease_ends IS NOT NULL)
            THEN clock_timestamp() + make_interval(secs => _lease) END
    WHERE id = r.id;
    RETURN r.inbox_size;
END $$;

-- One locked run must not hold up the leases of the others.
CREATE FUNCTION @.renew(_owners bigint[], _lease float8) RETURNS void LANGUAGE sql AS $$
    UPDATE @.runs SET lease_ends = clock_timestamp() + make_interval(secs => _lease) WHERE id = ANY (ARRAY (
        SELECT id FROM @.runs WHERE owner = ANY (_owners) AND status = 'running' AND lease_ends IS NOT NULL
        FOR NO KEY UPDATE SKIP LOCKED
    ))
$$;

CREATE FUNCTION @.release(_owner bigint) RETURNS void LANGUAGE sql AS $$
    UPDATE @.runs SET lease_ends = NULL WHERE owner = _owner AND status = 'running'
$$;

CREATE FUNCTION @.stored(r @.listing, _after int) RETURNS SETOF @.stored_run LANGUAGE sql STABLE AS $$
    SELECT r.id, r.tenant, r.run_id, r.session_id, r.turn, r.user_id, r.root, r.target, r.status, r.created,
        ARRAY (SELECT records FROM @.journal WHERE run = r.id AND place >= _after ORDER BY place),
        ARRAY (SELECT message FROM @.inbox WHERE run = r.id ORDER BY place)
$$;

CREATE FUNCTION @.load_run(_tenant text, _run text, _after int) RETURNS SETOF @.stored_run LANGUAGE sql STABLE AS $$
    SELECT s.* FROM @.listing r, @.stored(r, _after) s WHERE r.run_id = _run AND r.tenant = _tenant
$$;

CREATE FUNCTION @.load_session(_tenant text, _session text, _before int)
RETURNS SETOF @.stored_run LANGUAGE sql STABLE AS $$
    SELECT s.* FROM @.listing r, @.stored(r, 0) s
    WHERE r.session_id = _session AND r.tenant = _tenant AND (_before IS NULL OR r.turn < _before) ORDER BY r.turn
$$;

CREATE FUNCTION @.post(_tenant text, _run text, _message bytea, _token bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    r @.runs;
BEGIN
    SELECT * INTO r FROM @.runs WHERE run_id = _run AND tenant = _tenant FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN 'missing';
    ELSIF EXISTS (SELECT FROM @.inbox WHERE run = r.id AND token = _token) THEN
        RETURN 'posted';
    ELSIF r.status IN ('completed', 'abandoned') THEN
        RETURN 'finished';
    END IF;
    INSERT INTO @.inbox VALUES (r.id, r.inbox_size, _token, _message);
    UPDATE @.runs SET inbox_size = inbox_size + 1 WHERE id = r.id;
    RETURN 'posted';
END $$;

CREATE FUNCTION @.list_runs(
    _tenant text, _first_turns bool, _status text, _session text, _user text, _before bigint, _limit int
) RETURNS SETOF @.listing LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan AS $$
BEGIN
    RETURN QUERY SELECT * FROM @.listing
    WHERE tenant = _tenant AND (id > 0 OR coalesce(_status, _session, _user) IS NOT NULL)
        AND CASE WHEN _first_turns THEN turn = 0 ELSE run_id IS NOT NULL END
        AND (_status IS NULL OR stored_status = replace(_status, 'crashed', 'running'))
        AND (_status IS NULL OR _status NOT IN ('crashed', 'running') OR status = _status)
        AND (_session IS NULL OR session_id = _session)
        AND (_user IS NULL OR user_id = _user)
        AND (_before IS NULL OR id < _before)
    ORDER BY id DESC LIMIT _limit;
END $$;

CREATE FUNCTION @.shared_state(_tenant text, _user text) RETURNS TABLE (key bytea, value bytea) LANGUAGE sql STABLE AS $$
    SELECT key, value FROM @.shared WHERE tenant = _tenant AND holder IN ('', _user)
$$;

CREATE FUNCTION @.request_stop(_tenant text, _run text, _when text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    UPDATE @.runs SET stop = CASE
        WHEN coalesce(stop, _when) = _when THEN _when WHEN 'now' IN (stop, _when) THEN 'now' ELSE 'safe_point'
    END WHERE run_id = _run AND tenant = _tenant AND @.is_live(lease_ends);
    RETURN CASE
        WHEN FOUND THEN 'asked'
        WHEN EXISTS (SELECT FROM @.runs WHERE run_id = _run AND tenant = _tenant) THEN 'idle'
        ELSE 'missing'
    END;
END $$;

CREATE FUNCTION @.stop_requests(_owners bigint[]) RETURNS TABLE (owner bigint, stop text) LANGUAGE sql STABLE AS $$
    SELECT owner, stop FROM @.runs
    WHERE owner = ANY (_owners) AND status = 'running' AND stop IS NOT NULL AND lease_ends IS NOT NULL
$$;

CREATE FUNCTION @.due_runs(_root text) RETURNS SETOF @.listing LANGUAGE sql STABLE AS $$
    SELECT * FROM @.listing WHERE root = _root AND due <= date_part('epoch', now()) AND status != 'running'
$$;

CREATE FUNCTION @.tenants() RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT DISTINCT tenant FROM @.runs
$$;

-- Returns a session that is in use, and then deletes nothing.
CREATE FUNCTION @.delete_sessions(_tenant text, _sessions text[], _turns int) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[];
BEGIN
    -- First against new turns, and then against claims.
    _sessions := ARRAY (
        SELECT session_id FROM @.runs WHERE session_id = ANY (_sessions) AND tenant = _tenant AND turn = 0
        ORDER BY id FOR UPDATE
    );
    _ids := ARRAY (SELECT id FROM @.runs WHERE session_id = ANY (_sessions) AND tenant = _tenant ORDER BY id FOR UPDATE);
    IF _turns != cardinality(_ids) THEN
        RETURN NEXT '';
        RETURN;
    END IF;
    RETURN QUERY SELECT session_id FROM @.runs WHERE id = ANY (_ids) AND @.is_live(lease_ends) LIMIT 1;
    IF NOT FOUND THEN
        DELETE FROM @.journal WHERE run = ANY (_ids);
        DELETE FROM @.inbox WHERE run = ANY (_ids);
        DELETE FROM @.runs WHERE id = ANY (_ids);
        DELETE FROM @.files WHERE session_id = ANY (_sessions) AND tenant = _tenant;
    END IF;
END $$;

CREATE FUNCTION @.delete_session(_tenant text, _session text, _turns int) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT * FROM @.delete_sessions(_tenant, ARRAY[_session], _turns);
    IF NOT FOUND THEN  -- It may have files, and no run.
        DELETE FROM @.files WHERE session_id = _session AND tenant = _tenant;
    END IF;
END $$;

CREATE FUNCTION @.delete_user(_tenant text, _user text) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT * FROM @.delete_sessions(
        _tenant, ARRAY (SELECT session_id FROM @.runs WHERE user_id = _user AND tenant = _tenant AND turn = 0), NULL
    );
    IF NOT FOUND THEN
        DELETE FROM @.shared WHERE tenant = _tenant AND holder = _user;
        DELETE FROM @.files WHERE user_id = _user AND tenant = _tenant AND user_id != '';
    END IF;
END $$;

CREATE FUNCTION @.prune(_tenant text, _run text, _session text, _turn int, _kept bytea, _delete_if_alone bool)
RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    _id bigint;
BEGIN
    UPDATE @.runs SET run_id = NULL, batches = 1, inbox_size = 0
    WHERE run_id = _run AND tenant = _tenant AND session_id = _session AND turn = _turn RETURNING id INTO _id;
    IF FOUND THEN
        DELETE FROM @.journal WHERE run = _id;
        DELETE FROM @.inbox WHERE run = _id;
        INSERT INTO @.journal VALUES (_id, 0, 0, _kept);
        IF _delete_if_alone AND _turn = 0 THEN
            PERFORM @.delete_session(_tenant, _session, 1);
        END IF;
        RETURN NEXT 'pruned';
    END IF;
END $$;

CREATE FUNCTION @.folder(_tenant text, _session text, _user text) RETURNS SETOF @.files LANGUAGE sql STABLE AS $$
    SELECT * FROM @.files
    WHERE session_id = _session AND tenant = _tenant AND hashtext(user_id) = hashtext(_user) AND user_id = _user
$$;

CREATE FUNCTION @.versions(_tenant text, _session text, _user text, _name text)
RETURNS SETOF @.files LANGUAGE sql STABLE AS $$
    SELECT * FROM @.folder(_tenant, _session, _user) WHERE hashtext(name) = hashtext(_name) AND name = _name
$$;

CREATE FUNCTION @.save_file(_tenant text, _session text, _user text, _name text, _type text, _data bytea, _key bytea)
RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    _saved int;
    _next int;
BEGIN
    PERFORM @.lock_name(_tenant, _session, _user, _name);
    SELECT max(version) FILTER (WHERE key = _key), coalesce(max(version), 0) + 1 INTO _saved, _next
    FROM @.versions(_tenant, _session, _user, _name);
    IF _saved IS NULL THEN
        INSERT INTO @.files VALUES (DEFAULT, _tenant, _session, _user, _name, _next, _key, _type, _data);
    END IF;
    RETURN coalesce(_saved, _next);
END $$;

CREATE FUNCTION @.load_file(_tenant text, _session text, _user text, _name text, _version bigint)
RETURNS TABLE (version int, media_type text, data bytea) LANGUAGE sql STABLE AS $$
    SELECT version, media_type, data FROM @.versions(_tenant, _session, _user, _name)
    WHERE version = coalesce(_version, version) ORDER BY version DESC LIMIT 1
$$;

CREATE FUNCTION @.list_files(_tenant text, _session text, _user text)
RETURNS TABLE (name text, version int, media_type text, size int) LANGUAGE sql STABLE AS $$
    SELECT name, version, media_type, length(data) FROM @.folder(_tenant, _session, _user)
$$;

CREATE FUNCTION @.delete_file(_tenant text, _session text, _user text, _name text) RETURNS void LANGUAGE sql AS $$
    SELECT @.lock_name(_tenant, _session, _user, _name);
    DELETE FROM @.files WHERE id = ANY (ARRAY (SELECT id FROM @.versions(_tenant, _session, _user, _name)));
$$;
