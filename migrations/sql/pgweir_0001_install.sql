-- Installs pgweir. Made from sql/ by `make generated`; do not edit.

-- The whole schema. Each subject depends only on those above it.
create schema weir;
comment on schema weir is 'pgweir: public functions, types and views.';

-- `pgweir migrate` makes this one first, to keep its bookkeeping in.
create schema if not exists weir_private;
comment on schema weir_private is 'pgweir: tables and helpers. Grant nothing here.';

create table weir_private.schema_versions (
  version integer primary key,
  applied_at timestamptz not null default now()
);

create function weir.schema_version() returns integer
language sql stable security definer set search_path = pg_catalog, pg_temp
as $$ select max(version) from weir_private.schema_versions $$;

comment on function weir.schema_version is 'The number of the last migration applied.';

-- Every error of ours goes through here: a sentence for people as MESSAGE, and for programs a JSON
-- DETAIL with `code` and the figures.
create function weir_private.fail(state text, code text, message text, figures jsonb default '{}')
returns void language plpgsql as $$
begin
  raise exception using
    errcode = state, message = message, detail = figures || jsonb_build_object('code', code);
end
$$;

create function weir_private.bad_argument(code text, message text, figures jsonb default '{}')
returns void language sql as $$ select weir_private.fail('22023', code, message, figures) $$;

-- Raises a refusal that was built as a denial: an object with `code`, `message` and the figures.
create function weir_private.refuse(state text, denial jsonb) returns void
language sql as $$
  select weir_private.fail(state, denial ->> 'code', denial ->> 'message', denial - 'message')
$$;

-- Users' text inside a message: quoted, with control characters escaped, and cut to a sane length.
create function weir_private.quoted(value text) returns text
language sql stable
return coalesce(
  to_json(case when length(value) > 250 then left(value, 250) || '...' else value end)::text, 'null'
);

-- For work that waits for other writers and then counts what they wrote, which an older snapshot
-- would miss.
create function weir_private.require_read_committed(action text) returns void
language sql as $$
  select weir_private.bad_argument(
    'needs_read_committed', format('%s needs a READ COMMITTED transaction', action))
  where current_setting('transaction_isolation') in ('repeatable read', 'serializable')
$$;

-- The only source of time. Read it once per call, after the lock is held. pgweir.testing replaces
-- this function; there is no setting that fakes it, because any role could set one.
create function weir_private.now() returns timestamptz
language sql volatile
return clock_timestamp();

-- Plain `+` follows the connection's TimeZone, where a day may last 23 or 25 hours.
create function weir_private.add_utc(instant timestamptz, duration interval) returns timestamptz
language sql immutable
return timezone('UTC', timezone('UTC', instant) + duration);

-- An instant as ISO 8601 in UTC, for messages and JSON, whatever TimeZone and DateStyle say.
create function weir_private.utc_text(instant timestamptz) returns text
language sql stable
return to_char(timezone('UTC', instant), 'YYYY-MM-DD"T"HH24:MI:SS.US"+00:00"');

create function weir_private.duration_text(duration interval) returns text
language sql stable set intervalstyle = 'postgres'
return duration::text;

-- Each valid_ function returns its value or raises, so it is used in an assignment:
--   owner := weir_private.valid_key('owner', owner);
-- The planner inlines them, which leaves one comparison on the usual path. The reject_ functions
-- are declared immutable to keep that so; they never return.

create function weir_private.reject_null(argument text) returns void
language sql as $$
  select weir_private.bad_argument(
    'missing_argument', format('%s must not be null', argument),
    jsonb_build_object('argument', argument))
$$;

create function weir_private.reject_text(argument text, value text, kind text, max_length integer)
returns text language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  elsif value = '' then
    perform weir_private.bad_argument(
      kind || '_empty', format('%s must not be empty', argument),
      jsonb_build_object('argument', argument));
  end if;
  perform weir_private.bad_argument(
    kind || '_too_long',
    format('%s has %s characters; the limit is %s', argument, length(value), max_length),
    jsonb_build_object('argument', argument, 'length', length(value), 'max_length', max_length));
  return null;
end
$$;

create function weir_private.valid_key(argument text, value text) returns text
language sql immutable
return case
  when length(value) between 1 and 250 then value
  else weir_private.reject_text(argument, value, 'key', 250)
end;

create function weir_private.valid_name(argument text, value text) returns text
language sql immutable
return case
  when length(value) between 1 and 64 then value
  else weir_private.reject_text(argument, value, 'name', 64)
end;

-- Optional free text, such as a description.
create function weir_private.valid_text(argument text, value text, max_length integer) returns text
language sql immutable
return case
  when length(value) > max_length then weir_private.reject_text(argument, value, 'text', max_length)
  else value
end;

-- An optional document, measured as the JSON text that PostgreSQL prints for it.
create function weir_private.valid_document(argument text, value jsonb, max_bytes integer)
returns jsonb language plpgsql as $$
declare
  v_bytes integer := octet_length(value::text);
begin
  if v_bytes > max_bytes then
    perform weir_private.bad_argument(
      'document_too_large',
      format('%s has %s bytes; the limit is %s', argument, v_bytes, max_bytes),
      jsonb_build_object('argument', argument, 'bytes', v_bytes, 'max_bytes', max_bytes));
  end if;
  return value;
end
$$;

-- Years outside 1 to 9999 would not survive the trip to most clients.
create function weir_private.valid_instant(argument text, value timestamptz) returns timestamptz
language plpgsql as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  elsif value not between '0001-01-02 00:00+00' and '9999-12-31 00:00+00' then
    perform weir_private.bad_argument(
      'invalid_instant', format('%s must be between the years 1 and 9999', argument),
      jsonb_build_object('argument', argument));
  end if;
  return value;
end
$$;

create function weir_private.valid_future(argument text, value timestamptz, now timestamptz)
returns timestamptz language plpgsql as $$
begin
  if weir_private.valid_instant(argument, value) <= now then
    perform weir_private.bad_argument(
      'already_passed', format('%s (%s) has passed', argument, weir_private.utc_text(value)));
  end if;
  return value;
end
$$;

create function weir_private.reject_number(argument text, value numeric, low bigint, high bigint)
returns bigint language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  end if;
  perform weir_private.bad_argument(
    'invalid_' || argument,
    format('%s must be %s, not %s', argument,
           case when value < low then 'at least ' || low else 'at most ' || high end, value),
    jsonb_build_object('argument', argument));
  return null;
end
$$;

create function weir_private.valid_number(
  argument text, value bigint, low bigint, high bigint default 9223372036854775807
) returns bigint language sql immutable
return case
  when value between low and high then value
  else weir_private.reject_number(argument, value, low, high)
end;

create function weir_private.reject_duration(argument text, value interval) returns interval
language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  end if;
  perform weir_private.bad_argument(
    'invalid_duration',
    format('%s must be longer than zero and at most 1000 years, not %s',
           argument, weir_private.duration_text(value)),
    jsonb_build_object('argument', argument));
  return null;
end
$$;

create function weir_private.valid_duration(argument text, value interval) returns interval
language sql immutable
return case
  when value > interval '0' and value <= interval '1000 years' then value
  else weir_private.reject_duration(argument, value)
end;

-- For arguments that are JSON arrays of objects.

create function weir_private.valid_batch(argument text, items jsonb) returns jsonb
language plpgsql as $$
begin
  if items is null then
    perform weir_private.reject_null(argument);
  elsif jsonb_typeof(items) <> 'array' then
    perform weir_private.bad_argument('invalid_batch', format('%s must be a JSON array', argument));
  elsif jsonb_array_length(items) > 10000 then
    perform weir_private.bad_argument(
      'batch_too_large',
      format('%s has %s items; the limit is 10000', argument, jsonb_array_length(items)));
  end if;
  return items;
end
$$;

create function weir_private.reject_item(item jsonb, known_keys text[]) returns jsonb
language plpgsql immutable as $$
begin
  if jsonb_typeof(item) <> 'object' then
    perform weir_private.bad_argument('invalid_batch', 'it must be a JSON object');
  end if;
  perform weir_private.bad_argument(
    'unknown_key', format('unknown key %s', weir_private.quoted(key)))
  from jsonb_object_keys(item - known_keys) key;
  return null;
end
$$;

-- A misspelt key must not be dropped in silence.
create function weir_private.valid_item(item jsonb, known_keys text[]) returns jsonb
language sql immutable
return case
  when case when jsonb_typeof(item) = 'object' then item - known_keys = '{}' end then item
  else weir_private.reject_item(item, known_keys)
end;

-- Raises an item's error again, with the item's place in the batch, counted from 1. Errors from
-- PostgreSQL's own casts become bad arguments.
create function weir_private.fail_at(
  item text, place integer, state text, message text, detail text
) returns void language sql as $$
  select weir_private.fail(
    case when state like '22%' then '22023' else state end,
    coalesce(figures ->> 'code', 'invalid_value'),
    case when place is null then message else format('%s %s: %s', item, place, message) end,
    figures || jsonb_strip_nulls(jsonb_build_object('position', place)))
  from (select case when detail like '{"%' then detail else '{}' end::jsonb) as parsed (figures)
$$;

create table weir_private.settings (
  only_row boolean primary key default true constraint settings_has_one_row check (only_row),
  max_reason_length integer not null default 1000,
  rate_key_prefix text not null default 'weir',
  keep_finished_jobs interval not null default '1 day'
);

insert into weir_private.settings (only_row) values (true);

create view weir.settings as
select max_reason_length, rate_key_prefix, keep_finished_jobs from weir_private.settings;

comment on view weir.settings is 'What weir.configure has set.';

create function weir.configure(
  max_reason_length integer default null,
  rate_key_prefix text default null,
  keep_finished_jobs interval default null
) returns weir.settings
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_settings weir.settings;
begin
  if max_reason_length not between 1 and 100000 then
    perform weir_private.bad_argument(
      'invalid_setting', 'max_reason_length must be between 1 and 100000');
  end if;

  update weir_private.settings s
  set max_reason_length = coalesce(configure.max_reason_length, s.max_reason_length),
      rate_key_prefix = weir_private.valid_name(
        'rate_key_prefix', coalesce(configure.rate_key_prefix, s.rate_key_prefix)),
      keep_finished_jobs = weir_private.valid_duration(
        'keep_finished_jobs', coalesce(configure.keep_finished_jobs, s.keep_finished_jobs))
  returning s.max_reason_length, s.rate_key_prefix, s.keep_finished_jobs into v_settings;
  return v_settings;
end
$$;

comment on function weir.configure is
'Sets the longest reason that a lifecycle call accepts, the prefix of the rate limit keys that
transitions use, and how long the sweep leaves completed and skipped jobs. What is left out stays as
it was. Returns the settings.';

create function weir_private.valid_reason(reason text) returns text
language plpgsql stable as $$
begin
  return weir_private.valid_text(
    'reason', reason, (select s.max_reason_length from weir_private.settings s));
end
$$;

-- For statement triggers BEFORE UPDATE OR DELETE OR TRUNCATE. It stops the table's owner too.
create function weir_private.refuse_rewrite() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.fail(
    'WR106', 'append_only', format('%s is append-only: %s is not allowed', tg_table_name, tg_op),
    jsonb_build_object('table', tg_table_name, 'operation', tg_op));
  return null;
end
$$;

-- A role holds a level if it may execute that level's marker. Keeping levels in PostgreSQL's own
-- grants makes them follow role membership, renames, DROP OWNED and pg_dump.
create function weir_private.level_read() returns text language sql return 'read';
create function weir_private.level_use() returns text language sql return 'use';
create function weir_private.level_manage() returns text language sql return 'manage';

-- For arguments that ask more than their function does, such as overdraft. A definer cannot see who
-- called it, so the public function is an invoker that passes current_user down.
create function weir_private.require_manage(caller name, action text) returns void
language plpgsql as $$
begin
  if not has_function_privilege(caller, 'weir_private.level_manage()', 'execute') then
    perform weir_private.fail(
      '42501', 'access_denied',
      format('role %s needs the manage level to %s', weir_private.quoted(caller), action),
      jsonb_build_object('role', caller, 'level', 'manage'));
  end if;
end
$$;

-- A key may be repeated only with the request that first used it.
create function weir_private.require_same_request(idempotency_key text, first jsonb, repeat jsonb)
returns void language plpgsql as $$
begin
  if first <> repeat then
    perform weir_private.fail(
      'WR101', 'idempotency_conflict',
      format('idempotency key %s was first used for another request: %s',
             weir_private.quoted(idempotency_key), first),
      jsonb_build_object('idempotency_key', idempotency_key, 'first', first, 'repeat', repeat));
  end if;
end
$$;


-- Every key here starts with the owner, and ids come from the owner's version counter, so that the
-- tables can be distributed by owner. Keys use the "C" collation: exact, and cheap to compare.

-- The lock row. It is never deleted, since an old snapshot would then not notice later writers.
create table weir_private.credit_owners (
  owner text collate "C" constraint credit_owners_pkey primary key,
  version bigint not null,
  extras_in text[] collate "C"  -- the buckets that have ever had a hold, a grant or own settings
) with (fillfactor = 50);

-- The one source of truth. Ids and times rise together, so (created_at, entry_id) is ledger order.
create table weir_private.credit_entries (
  entry_id bigint not null,
  amount bigint not null,
  created_at timestamptz not null,
  owner text collate "C" not null,
  bucket text collate "C" not null,
  kind text not null,
  description text,
  metadata jsonb,
  expires_at timestamptz,  -- of an expiring addition
  refers_to bigint,        -- the deduction, addition or hold concerned, or a transfer's other entry
  other_owner text,        -- of a transfer
  primary key (owner, entry_id)
);

create index credit_entries_in_order
on weir_private.credit_entries (owner, bucket, created_at, entry_id);

create index credit_entries_reversals
on weir_private.credit_entries (owner, refers_to) where refers_to is not null;

create trigger append_only before update or delete or truncate on weir_private.credit_entries
for each statement execute function weir_private.refuse_rewrite();

-- A cache: the sum of a bucket's entries up to and including one. Deleting rows changes no answer.
create table weir_private.credit_subtotals (
  entry_id bigint not null,
  created_at timestamptz not null,
  balance bigint not null,
  owner text collate "C" not null,
  bucket text collate "C" not null,
  primary key (owner, bucket, created_at, entry_id)
);

-- What each idempotency key asked for, and the answer it got.
create table weir_private.credit_requests (
  owner text collate "C" not null,
  idempotency_key text collate "C" not null,
  request jsonb not null,
  result jsonb not null,
  primary key (owner, idempotency_key)
);

create trigger append_only before update or delete or truncate on weir_private.credit_requests
for each statement execute function weir_private.refuse_rewrite();

-- In both tables of settings, null leaves the choice to the next less specific row.
create table weir_private.credit_defaults (
  bucket text collate "C" constraint credit_defaults_pkey primary key,  -- '' for every bucket
  minimum_balance bigint,
  allow_overdraft boolean
);

create table weir_private.credit_owner_settings (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  minimum_balance bigint,
  allow_overdraft boolean,
  constraint credit_owner_settings_pkey primary key (owner, bucket)
);

-- Additions that expire. `remaining` is derived: it is the sum of the grant's draws.
create table weir_private.credit_grants (
  owner text collate "C" not null,
  grant_id bigint not null,  -- the entry that added it
  bucket text collate "C" not null,
  expires_at timestamptz not null,
  remaining bigint not null constraint grant_is_not_overdrawn check (remaining >= 0),
  live boolean generated always as (remaining > 0) stored,  -- so that most draws are HOT updates
  primary key (owner, grant_id)
) with (fillfactor = 80);

create index credit_grants_live on weir_private.credit_grants (owner, expires_at) where live;

-- For the sweep. Only its query has the second condition, so no plan for one owner can use this.
create index credit_grants_due
on weir_private.credit_grants (expires_at) where live and expires_at < 'infinity';

-- What an entry took from a grant (negative) or gave to it.
create table weir_private.credit_draws (
  owner text collate "C" not null,
  entry_id bigint not null,
  grant_id bigint not null,
  covers_debt boolean not null,
  amount bigint not null,
  primary key (owner, entry_id, grant_id, covers_debt)
);

create trigger append_only before update or delete or truncate on weir_private.credit_draws
for each statement execute function weir_private.refuse_rewrite();

create table weir_private.credit_holds (
  owner text collate "C" not null,
  hold_id bigint not null,
  bucket text collate "C" not null,
  amount bigint not null constraint hold_is_positive check (amount > 0),
  description text,
  metadata jsonb,
  created_at timestamptz not null,
  expires_at timestamptz not null,
  captured bigint,   -- null until the hold is settled; 0 for a release
  settlement jsonb,  -- the answer that a repeat gets
  primary key (owner, hold_id)
);

create index credit_holds_open
on weir_private.credit_holds (owner, expires_at) where captured is null;

-- The part of a grant that a hold has set aside. It outlives the grant's date until the hold ends.
create table weir_private.credit_pins (
  owner text collate "C" not null,
  grant_id bigint not null,
  hold_id bigint not null,
  amount bigint not null,
  held_until timestamptz not null,
  primary key (owner, grant_id, held_until, hold_id)
);

create index credit_pins_by_hold on weir_private.credit_pins (owner, hold_id);

-- Takes the owner's lock, and returns the first of `ids` new ids. Updating the row, not just
-- locking it, makes a rival with an older snapshot fail with 40001 rather than decide on it.
create function weir_private.lock_owner(owner text, ids bigint default 1) returns bigint
language plpgsql as $$
declare
  v_version bigint;
begin
  update weir_private.credit_owners o set version = o.version + ids
  where o.owner = lock_owner.owner
  returning o.version into v_version;

  if not found then
    insert into weir_private.credit_owners as o values (lock_owner.owner, ids)
    on conflict on constraint credit_owners_pkey do update set version = o.version + ids
    returning o.version into v_version;
  end if;
  return v_version - ids + 1;
end
$$;

-- Tells open_account to look for this bucket's holds, grants and settings from now on.
create function weir_private.note_extras(owner text, bucket text) returns void
language plpgsql as $$
begin
  update weir_private.credit_owners o set extras_in = o.extras_in || bucket
  where o.owner = note_extras.owner and (bucket = any (o.extras_in)) is not true;
end
$$;

-- A balance is the last subtotal plus the entries after it, which keeps its cost flat.
-- The planner inlines these SQL functions into the queries that use them.

create function weir_private.subtotal_spacing() returns integer
language sql immutable
return 8;

-- Newest first.
create function weir_private.subtotals(owner text, bucket text)
returns setof weir_private.credit_subtotals language sql stable as $$
  select * from weir_private.credit_subtotals s
  where s.owner = subtotals.owner and s.bucket = subtotals.bucket
  order by s.created_at desc, s.entry_id desc
$$;

-- The entries after a subtotal, or if that is null, all of them.
create function weir_private.entries_after(
  owner text, bucket text, after_time timestamptz, after_id bigint
) returns setof weir_private.credit_entries language sql stable as $$
  select * from weir_private.credit_entries e
  where e.owner = entries_after.owner and e.bucket = entries_after.bucket
    and (e.created_at, e.entry_id) > (coalesce(after_time, '-infinity'), coalesce(after_id, 0))
$$;

-- The sum of a bucket's entries up to a place, and how many of them no subtotal covers.
create function weir_private.ledger_sum(
  owner text, bucket text,
  until_time timestamptz default 'infinity', until_id bigint default 9223372036854775807
) returns table (balance bigint, uncovered bigint)
language sql stable as $$
  select (coalesce(s.balance, 0) + coalesce(tail.total, 0))::bigint, tail.entries
  from (select) nothing
  left join lateral (
    select * from weir_private.subtotals(owner, bucket) s
    where (s.created_at, s.entry_id) <= (until_time, until_id) limit 1
  ) s on true
  cross join lateral (
    select sum(e.amount) as total, count(*) as entries
    from weir_private.entries_after(ledger_sum.owner, ledger_sum.bucket, s.created_at, s.entry_id) e
    where (e.created_at, e.entry_id) <= (until_time, until_id)
  ) tail
$$;

-- Adds the subtotals that the bucket lacks, however many. The caller holds the owner's lock.
create function weir_private.append_subtotals(owner text, bucket text) returns void
language plpgsql as $$
declare
  v_last weir_private.credit_subtotals;
begin
  select * into v_last from weir_private.subtotals(owner, bucket) limit 1;

  insert into weir_private.credit_subtotals (owner, bucket, created_at, entry_id, balance)
  select owner, bucket, tail.created_at, tail.entry_id, coalesce(v_last.balance, 0) + tail.total
  from (
    select e.created_at, e.entry_id, sum(e.amount) over in_order as total,
           count(*) over in_order as place
    from weir_private.entries_after(owner, bucket, v_last.created_at, v_last.entry_id) e
    window in_order as (order by e.created_at, e.entry_id rows unbounded preceding)
  ) tail
  where tail.place % weir_private.subtotal_spacing() = 0;
end
$$;

-- How entries draw on expiring grants. Credit that does not expire needs no tracking: it is the
-- balance less what the grants have left. The caller holds the owner's lock throughout.

-- A bucket's grants with credit left. `free` leaves out what open holds have pinned.
create function weir_private.live_grants(owner text, bucket text, at timestamptz)
returns table (grant_id bigint, expires_at timestamptz, remaining bigint, free bigint)
language sql stable as $$
  select g.grant_id, g.expires_at, g.remaining, greatest(g.remaining - pins.total, 0)::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select coalesce(sum(p.amount), 0) as total from weir_private.credit_pins p
    where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > at
  ) pins
  where g.owner = live_grants.owner and g.bucket = live_grants.bucket and g.live
$$;

-- The same grants laid end to end in spending order, soonest expiry first. Each covers a stretch of
-- the line, and spending some amount takes whatever lies under it.
create function weir_private.grants_in_line(
  owner text, bucket text, at timestamptz, pinned_too boolean default false
) returns table (grant_id bigint, starts numeric, ends numeric)
language sql stable as $$
  select g.grant_id, sum(size) over in_line - size, sum(size) over in_line
  from weir_private.live_grants(owner, bucket, at) g,
       lateral (select case when pinned_too then g.remaining else g.free end) usable (size)
  where size > 0
  window in_line as (order by g.expires_at, g.grant_id rows unbounded preceding)
$$;

-- The only way that a grant's `remaining` changes.
create function weir_private.record_draws(draws weir_private.credit_draws[]) returns void
language plpgsql as $$
declare
  v_sum record;
begin
  insert into weir_private.credit_draws select * from unnest(draws);

  -- Not a join, which a plan cached while the table was small could run over all of it.
  for v_sum in
    select owner, grant_id, sum(amount) as total from unnest(draws) group by owner, grant_id
  loop
    update weir_private.credit_grants g set remaining = g.remaining + v_sum.total
    where g.owner = v_sum.owner and g.grant_id = v_sum.grant_id;
  end loop;
end
$$;

-- Takes the deductions from `first_entry_id` on out of the free grants, as far as those reach.
create function weir_private.draw_on_grants(
  owner text, bucket text, first_entry_id bigint, at timestamptz
) returns void language plpgsql as $$
begin
  perform weir_private.record_draws(array(
    select (e.owner, e.entry_id, g.grant_id, false,
            greatest(e.starts, g.starts) - least(e.ends, g.ends))::weir_private.credit_draws
    from (
      select e.owner, e.entry_id,
             e.amount - sum(e.amount) over in_line as starts, -sum(e.amount) over in_line as ends
      from weir_private.credit_entries e
      where e.owner = draw_on_grants.owner and e.bucket = draw_on_grants.bucket
        and (e.created_at, e.entry_id) >= (at, first_entry_id) and e.amount < 0
      window in_line as (order by e.created_at, e.entry_id rows unbounded preceding)
    ) e
    join weir_private.grants_in_line(draw_on_grants.owner, bucket, at) g
      on g.starts < e.ends and e.starts < g.ends));
end
$$;

-- Keeps the grants from holding more than the balance, which is why expiry can never overdraw.
-- So a new grant first repays debt, and an overdraft uses up pinned credit before it makes any.
create function weir_private.cover_debt(
  owner text, bucket text, entry_id bigint, balance bigint, at timestamptz
) returns void language plpgsql as $$
declare
  v_debt numeric;
begin
  select sum(g.remaining) - greatest(balance, 0) into v_debt
  from weir_private.live_grants(owner, bucket, at) g;

  if v_debt > 0 then
    perform weir_private.record_draws(array(
      select (owner, entry_id, g.grant_id, true,
              g.starts - least(g.ends, v_debt))::weir_private.credit_draws
      from weir_private.grants_in_line(owner, bucket, at, pinned_too => true) g
      where g.starts < v_debt));
  end if;
end
$$;

create function weir_private.open_grant(
  owner text, bucket text, entry_id bigint, amount bigint, expires_at timestamptz
) returns void language plpgsql as $$
begin
  perform weir_private.note_extras(owner, bucket);
  insert into weir_private.credit_grants (owner, grant_id, bucket, expires_at, remaining)
  values (owner, entry_id, bucket, expires_at, 0);

  perform weir_private.record_draws(
    array[(owner, entry_id, entry_id, false, amount)::weir_private.credit_draws]);
end
$$;

-- Credit that has expired by `at` but has no entry yet. Readers subtract it; writers record it.
-- A grant shrinks to what holds have pinned at its own date, and again as each of those holds ends.
create function weir_private.due_expiries(owner text, at timestamptz)
returns table (bucket text, grant_id bigint, expired_at timestamptz, amount bigint)
language sql stable as $$
  select g.bucket, g.grant_id, step.instant, step.amount::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select instant, lag(kept, 1, g.remaining::numeric) over (order by instant) - kept as amount
    from (
      select instant, least(g.remaining, sum(freed) over ()
                                         - sum(freed) over (order by instant)) as kept
      from (
        select g.expires_at, 0
        union all
        select p.held_until, sum(p.amount) from weir_private.credit_pins p
        where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > g.expires_at
        group by p.held_until
      ) ends (instant, freed)
    ) shrinking
  ) step
  where g.owner = due_expiries.owner and g.live and g.expires_at <= at
    and step.instant <= at and step.amount > 0
$$;

-- Appends the owner's due expiries, in all buckets, and says whether there were any. Every write
-- does this first, so an entry can bear the instant of the expiry itself and times still rise.
create function weir_private.record_expiries(owner text, not_before timestamptz, at timestamptz)
returns boolean language plpgsql as $$
declare
  v_count bigint := (select count(*) from weir_private.due_expiries(owner, at));
  v_first_id bigint;
  v_draws weir_private.credit_draws[];
  v_buckets text[];
begin
  if v_count = 0 then
    return false;
  end if;
  v_first_id := weir_private.lock_owner(owner, v_count);

  with entries as (
    insert into weir_private.credit_entries as e
      (owner, entry_id, bucket, amount, kind, created_at, refers_to)
    select record_expiries.owner,
           v_first_id - 1 + row_number() over (order by d.expired_at, d.grant_id),
           d.bucket, -d.amount, 'expiry', greatest(d.expired_at, not_before), d.grant_id
    from weir_private.due_expiries(record_expiries.owner, at) d
    returning e.bucket,
              (e.owner, e.entry_id, e.refers_to, false, e.amount)::weir_private.credit_draws
  )
  select array_agg(draw), array_agg(distinct bucket) into v_draws, v_buckets
  from entries as recorded (bucket, draw);

  perform weir_private.record_draws(v_draws);
  perform weir_private.append_subtotals(owner, bucket) from unnest(v_buckets) bucket;
  return true;
end
$$;

-- The most specific setting wins.
create function weir_private.guard_of(owner text, bucket text)
returns table (minimum_balance bigint, allow_overdraft boolean) language sql stable as $$
  select coalesce(own.minimum_balance, shared.minimum_balance, everyone.minimum_balance, 0),
         coalesce(own.allow_overdraft, shared.allow_overdraft, everyone.allow_overdraft, false)
  from (select) nothing
  left join weir_private.credit_owner_settings own
    on own.owner = guard_of.owner and own.bucket = guard_of.bucket
  left join weir_private.credit_defaults shared on shared.bucket = guard_of.bucket
  left join weir_private.credit_defaults everyone on everyone.bucket = ''
$$;

create function weir.configure_credits(
  minimum_balance bigint default null,
  allow_overdraft boolean default null,
  bucket text default null,
  owner text default null,
  unset text[] default null
) returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_keep_minimum boolean := not coalesce('minimum_balance' = any (unset), false);
  v_keep_overdraft boolean := not coalesce('allow_overdraft' = any (unset), false);
begin
  if not unset <@ array['minimum_balance', 'allow_overdraft'] then
    perform weir_private.bad_argument(
      'unknown_setting', 'unset takes the names minimum_balance and allow_overdraft');
  end if;

  if owner is null then
    insert into weir_private.credit_defaults as s
    values (case when bucket is null then '' else weir_private.valid_name('bucket', bucket) end,
            minimum_balance, allow_overdraft)
    on conflict on constraint credit_defaults_pkey do update set
      minimum_balance =
        coalesce(excluded.minimum_balance, case when v_keep_minimum then s.minimum_balance end),
      allow_overdraft =
        coalesce(excluded.allow_overdraft, case when v_keep_overdraft then s.allow_overdraft end);
  else
    perform weir_private.lock_owner(weir_private.valid_key('owner', owner) collate "C");
    perform weir_private.note_extras(owner collate "C", weir_private.bucket_or_default(bucket));
    insert into weir_private.credit_owner_settings as s
    values (owner, weir_private.bucket_or_default(bucket), minimum_balance, allow_overdraft)
    on conflict on constraint credit_owner_settings_pkey do update set
      minimum_balance =
        coalesce(excluded.minimum_balance, case when v_keep_minimum then s.minimum_balance end),
      allow_overdraft =
        coalesce(excluded.allow_overdraft, case when v_keep_overdraft then s.allow_overdraft end);
  end if;
end
$$;

comment on function weir.configure_credits is
'Sets the overdraft guard for everyone, for a bucket, or for an owner''s bucket; the most specific
setting wins. What is left out stays as it was. `unset` names the settings to remove.';

create view weir.credit_settings as
select null as owner, nullif(bucket, '') as bucket, minimum_balance, allow_overdraft
from weir_private.credit_defaults
where minimum_balance is not null or allow_overdraft is not null
union all
select owner, bucket, minimum_balance, allow_overdraft
from weir_private.credit_owner_settings
where minimum_balance is not null or allow_overdraft is not null;

comment on view weir.credit_settings is
'What weir.configure_credits has set. A null owner or bucket means all of them.';

-- All that a decision needs to know about one bucket of one owner.
create type weir_private.account as (
  owner text collate "C",
  bucket text collate "C",
  next_id bigint,          -- for this call's entry or hold; null if the owner is not locked
  at timestamptz,          -- this call's time, never before the owner's last entry
  balance bigint,
  available bigint,        -- the balance less open holds
  minimum_balance bigint,
  allow_overdraft boolean,
  uncovered bigint,        -- entries since the last subtotal
  has_grants boolean       -- false if this bucket has no live grant
);

create function weir_private.bucket_or_default(bucket text) returns text
language sql immutable
return case when bucket is null then 'default' else weir_private.valid_name('bucket', bucket) end;

-- Where most owners have few entries, a cached plan would rather sort them than walk the index.
create function weir_private.last_entry_time(owner text) returns timestamptz
language plpgsql stable set enable_sort = off as $$
begin
  return (select e.created_at from weir_private.credit_entries e
          where e.owner = last_entry_time.owner order by e.entry_id desc limit 1);
end
$$;

-- The account as the tables have it, with due expiries still in the balance.
create function weir_private.stored_account(
  owner text, bucket text, next_id bigint, now timestamptz
) returns setof weir_private.account language sql stable as $$
  select stored_account.owner, stored_account.bucket, next_id,
         greatest(now, weir_private.last_entry_time(stored_account.owner)),
         ledger.balance,
         (ledger.balance - (
           select coalesce(sum(h.amount), 0) from weir_private.credit_holds h
           where h.owner = stored_account.owner and h.bucket = stored_account.bucket
             and h.captured is null and h.expires_at > now))::bigint,
         guard.minimum_balance, guard.allow_overdraft, ledger.uncovered,
         exists (select from weir_private.credit_grants g
                 where g.owner = stored_account.owner and g.live)
  from weir_private.ledger_sum(owner, bucket) ledger, weir_private.guard_of(owner, bucket) guard
$$;

-- Records what has expired, and reads the account of an owner who is locked.
create function weir_private.settled_account(owner text, bucket text, next_id bigint, ids bigint)
returns weir_private.account language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_account weir_private.account;
begin
  select * into v_account from weir_private.stored_account(owner, bucket, next_id, v_now);

  if v_account.has_grants then
    if weir_private.record_expiries(owner, weir_private.last_entry_time(owner), v_now) then
      next_id := weir_private.lock_owner(owner, ids);
      select * into v_account from weir_private.stored_account(owner, bucket, next_id, v_now);
    end if;
  end if;
  return v_account;
end
$$;

-- Locks the owner, reserves `ids` ids, and reads the account. Every write starts here. Most
-- accounts are no more than their entries, and skip the other lookups of stored_account.
create function weir_private.open_account(owner text, bucket text, ids bigint default 1)
returns weir_private.account language plpgsql as $$
declare
  v_id bigint;
  v_now timestamptz;
  v_extras_in text[];
  v_is_plain boolean;
  v_has_defaults boolean;
  v_last weir_private.credit_subtotals;
  v_uncovered bigint;
  v_account weir_private.account;
begin
  update weir_private.credit_owners o set version = o.version + ids
  where o.owner = open_account.owner
  returning o.version - ids + 1, weir_private.now(), o.extras_in, o.extras_in is null,
            exists (select from weir_private.credit_defaults)
  into v_id, v_now, v_extras_in, v_is_plain, v_has_defaults;
  if not v_is_plain and bucket <> all (v_extras_in) then
    perform from weir_private.credit_grants g
    where g.owner = open_account.owner and g.live and g.expires_at <= v_now limit 1;
    v_is_plain := not found;  -- what has expired in any bucket must be recorded first
  end if;
  if v_is_plain is not true then
    return weir_private.settled_account(
      owner, bucket, coalesce(v_id, weir_private.lock_owner(owner, ids)), ids);
  end if;

  select * into v_last from weir_private.subtotals(owner, bucket) limit 1;
  select (coalesce(v_last.balance, 0) + coalesce(sum(e.amount), 0))::bigint, count(*),
         coalesce(max(e.entry_id), v_last.entry_id), coalesce(max(e.created_at), v_last.created_at)
  into v_last.balance, v_uncovered, v_last.entry_id, v_last.created_at
  from weir_private.entries_after(owner, bucket, v_last.created_at, v_last.entry_id) e;
  if v_last.entry_id is distinct from v_id - 1 then  -- another bucket may have a later entry
    v_last.created_at := weir_private.last_entry_time(owner);
  end if;

  v_account := (owner, bucket, v_id, greatest(v_now, v_last.created_at), v_last.balance,
                v_last.balance, 0, false, v_uncovered, false)::weir_private.account;
  if v_has_defaults then
    select * into v_account.minimum_balance, v_account.allow_overdraft
    from weir_private.guard_of(owner, bucket);
  end if;
  return v_account;
end
$$;

-- The same account for a reader: one snapshot, no lock, no write.
create function weir_private.view_account(owner text, bucket text, now timestamptz)
returns weir_private.account language plpgsql stable as $$
declare
  v_account weir_private.account;
  v_expired bigint;
begin
  select * into v_account from weir_private.stored_account(owner, bucket, null, now);

  if v_account.has_grants then
    select coalesce(sum(d.amount), 0) into v_expired
    from weir_private.due_expiries(owner, now) d where d.bucket = v_account.bucket;
    v_account.balance := v_account.balance - v_expired;
    v_account.available := v_account.available - v_expired;
  end if;
  return v_account;
end
$$;

-- For writes that can leave credit in a grant past its date: it expires in the same call.
create function weir_private.balance_after_expiries(account weir_private.account) returns bigint
language plpgsql as $$
begin
  perform weir_private.record_expiries(account.owner, account.at, account.at);
  return (select balance from weir_private.ledger_sum(account.owner, account.bucket));
end
$$;

create type weir.credit_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean
);

comment on type weir.credit_result is
'`requested` is the signed change. `available` is what the bucket had when the guard decided, less
open holds. `balance` is what the call left. `entry_id` is null if no entry was written.';

-- The overdraft guard. `allow_overdraft` is the call's word, which beats the settings.
create function weir_private.passes_guard(
  account weir_private.account, change bigint, allow_overdraft boolean
) returns boolean language sql immutable
return change >= 0
  or coalesce(allow_overdraft, (account).allow_overdraft)
  or (account).available::numeric + change >= (account).minimum_balance;

create function weir_private.checked_bigint(value numeric) returns bigint
language plpgsql immutable as $$
begin
  if value not between -9223372036854775808 and 9223372036854775807 then
    perform weir_private.bad_argument(
      'balance_overflow', 'the change would take the balance out of the range of bigint');
  end if;
  return value::bigint;
end
$$;

-- Numbers of opposite signs cannot overflow, which spares most deductions the check.
create function weir_private.credit_accepted(
  account weir_private.account, change bigint, entry_id bigint
) returns weir.credit_result language sql immutable
return row(
  true, entry_id, change, (account).available, (account).minimum_balance,
  case when ((account).balance < 0) <> (change < 0) then (account).balance + change
       else weir_private.checked_bigint((account).balance::numeric + change) end,
  false
)::weir.credit_result;

create function weir_private.credit_refused(account weir_private.account, change bigint)
returns weir.credit_result language sql immutable
return row(
  false, null, change, (account).available, (account).minimum_balance, (account).balance, false
)::weir.credit_result;

-- Why a change was refused, as a denial: `code`, `message` and the figures.
create function weir_private.shortfall(
  owner text, bucket text, requested numeric, available numeric, minimum_balance numeric
) returns jsonb language sql stable
return jsonb_build_object(
  'code', 'insufficient_credits',
  'message',
    format('insufficient credits for %s in bucket %s: tried to take %s, but %s is available',
           weir_private.quoted(owner), weir_private.quoted(bucket), -requested, available)
    || case when minimum_balance <> 0 then ' and the minimum is ' || minimum_balance else '' end,
  'owner', owner, 'bucket', bucket, 'requested', requested, 'available', available,
  'minimum_balance', minimum_balance);

-- A refusal in either of its forms: raised, or returned as a row.
create function weir_private.refuse_change(
  account weir_private.account, change bigint, raising boolean
) returns weir.credit_result language plpgsql as $$
begin
  if raising then
    perform weir_private.refuse('WR001', weir_private.shortfall(
      account.owner, account.bucket, change, account.available, account.minimum_balance));
  end if;
  return weir_private.credit_refused(account, change);
end
$$;

create function weir.check_deduction(
  owner text, amount bigint, bucket text default 'default', allow_overdraft boolean default null
) returns weir.credit_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_change bigint := -weir_private.valid_number('amount', amount, 1);
  v_account weir_private.account := weir_private.view_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket),
    weir_private.now());
begin
  if weir_private.passes_guard(v_account, v_change, allow_overdraft) then
    return weir_private.credit_accepted(v_account, v_change, null);
  end if;
  return weir_private.credit_refused(v_account, v_change);
end
$$;

comment on function weir.check_deduction is
'What weir.try_deduct_credits would answer now. Takes no lock and writes nothing.';

-- A request is what a repeat must agree on: the operation, bucket and amount, and the other entry
-- or owner if there is one. The caller holds the owner's lock, so a key cannot be used twice.

create function weir_private.credit_request(
  operation text, bucket text, amount bigint, target text default null
) returns jsonb language sql stable
return jsonb_strip_nulls(jsonb_build_object(
  'operation', operation, 'bucket', bucket, 'amount', amount, 'target', target));

-- The key's first result, in the type of `shape` and marked as replayed; null if the key is new.
create function weir_private.replay(
  shape anyelement, owner text, idempotency_key text, request jsonb
) returns anyelement language plpgsql as $$
declare
  v_first weir_private.credit_requests;
begin
  select * into v_first from weir_private.credit_requests r
  where r.owner = replay.owner and r.idempotency_key = replay.idempotency_key;
  if not found then
    return null;
  end if;
  perform weir_private.require_same_request(idempotency_key, v_first.request, request);
  return jsonb_populate_record(shape, v_first.result || '{"replayed": true}');
end
$$;

create function weir_private.remember(owner text, idempotency_key text, request jsonb, result jsonb)
returns void language plpgsql as $$
begin
  if idempotency_key is not null then
    insert into weir_private.credit_requests values (owner, idempotency_key, request, result);
  end if;
end
$$;

-- What every write may carry besides its amount. Returns true or raises.
create function weir_private.valid_notes(description text, metadata jsonb, idempotency_key text)
returns boolean language sql
return (description is null
        or weir_private.valid_text('description', description, 1000) is not null)
  and (metadata is null or weir_private.valid_document('metadata', metadata, 16384) is not null)
  and (idempotency_key is null
       or weir_private.valid_key('idempotency_key', idempotency_key) is not null);

-- For the writes that the use level may make.
create function weir_private.check_write(
  description text, metadata jsonb, idempotency_key text, allow_overdraft boolean, caller name
) returns void language plpgsql as $$
begin
  if weir_private.valid_notes(description, metadata, idempotency_key) and allow_overdraft then
    perform weir_private.require_manage(caller, 'allow an overdraft');
  end if;
end
$$;

-- Appends one entry to an open account. The guard has had its say by now.
create function weir_private.append_entry(
  account weir_private.account,
  kind text,
  change bigint,
  description text,
  metadata jsonb,
  expires_at timestamptz default null,
  refers_to bigint default null,
  other_owner text default null
) returns weir.credit_result language plpgsql as $$
declare
  v_result weir.credit_result := weir_private.credit_accepted(account, change, account.next_id);
begin
  insert into weir_private.credit_entries values (
    account.next_id, change, account.at, account.owner, account.bucket, kind, description, metadata,
    expires_at, refers_to, other_owner);

  if account.uncovered >= weir_private.subtotal_spacing() - 1 then
    insert into weir_private.credit_subtotals
    values (account.next_id, account.at, v_result.balance, account.owner, account.bucket);
  end if;
  return v_result;
end
$$;

create function weir_private.append_grant(
  account weir_private.account, amount bigint, description text, metadata jsonb,
  expires_at timestamptz
) returns weir.credit_result language plpgsql as $$
declare
  v_result weir.credit_result;
begin
  expires_at := weir_private.valid_future('expires_at', expires_at, account.at);
  v_result := weir_private.append_entry(account, 'add', amount, description, metadata, expires_at);
  perform weir_private.open_grant(
    account.owner, account.bucket, account.next_id, amount, expires_at);
  if account.balance < 0 then
    perform weir_private.cover_debt(
      account.owner, account.bucket, account.next_id, v_result.balance, account.at);
  end if;
  return v_result;
end
$$;

-- Pays for the entry just appended out of the grants, soonest expiry first.
create function weir_private.spend_grants(account weir_private.account, balance bigint)
returns void language plpgsql as $$
begin
  perform weir_private.draw_on_grants(account.owner, account.bucket, account.next_id, account.at);
  if account.available < account.balance then  -- only holds keep a draw from reaching every grant
    perform weir_private.cover_debt(
      account.owner, account.bucket, account.next_id, balance, account.at);
  end if;
end
$$;

create function weir_private.find_entry(owner text, entry_id bigint)
returns weir_private.credit_entries language plpgsql as $$
declare
  v_entry weir_private.credit_entries;
begin
  entry_id := weir_private.valid_number('entry_id', entry_id, 1);
  select * into v_entry from weir_private.credit_entries e
  where e.owner = find_entry.owner and e.entry_id = find_entry.entry_id;
  if not found then
    perform weir_private.bad_argument(
      'unknown_entry', format('%s has no entry %s', weir_private.quoted(owner), entry_id));
  end if;
  return v_entry;
end
$$;

create view weir.credit_entries as
select
  entry_id, owner, bucket, amount, kind, description, metadata, created_at,
  expires_at, refers_to, other_owner
from weir_private.credit_entries;

comment on view weir.credit_entries is
'The ledger. `kind` is add, deduct, modify, set, capture, refund, revoke, transfer or expiry.
`refers_to` is the hold captured, the deduction refunded, the addition that was revoked or expired,
or the entry of `other_owner` in a transfer.';

-- Add, deduct, modify and set: one function, which differs by how the amount is read.

create function weir_private.reject_zero() returns bigint
language plpgsql as $$
begin
  perform weir_private.bad_argument('invalid_amount', 'amount must not be zero');
  return null;
end
$$;

create function weir_private.valid_amount(operation text, amount bigint) returns bigint
language sql
return case
  when operation in ('add', 'deduct') then weir_private.valid_number('amount', amount, 1)
  when operation = 'set' then weir_private.valid_number('balance', amount, -9223372036854775808)
  when amount = 0 then weir_private.reject_zero()
  else weir_private.valid_number('amount', amount, -9223372036854775808)
end;

create function weir_private.change_credits(
  operation text, owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, expires_at timestamptz,
  caller name, raising boolean
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_account weir_private.account;
  v_request jsonb;
  v_change bigint;
  v_result weir.credit_result;
begin
  if (amount > 0) is not true then
    amount := weir_private.valid_amount(operation, amount);
  end if;
  if not (description, metadata, idempotency_key, allow_overdraft) is null then
    perform weir_private.check_write(
      description, metadata, idempotency_key, allow_overdraft, caller);
  end if;

  v_account := weir_private.open_account(
    weir_private.valid_key('owner', owner), weir_private.bucket_or_default(bucket));

  if idempotency_key is not null then
    v_request := weir_private.credit_request(operation, v_account.bucket, amount);
    v_result := weir_private.replay(v_result, owner, idempotency_key, v_request);
    if v_result.replayed then
      return v_result;
    end if;
  end if;

  if operation = 'set' then
    v_change := weir_private.checked_bigint(amount::numeric - v_account.balance);
  else
    v_change := case operation when 'deduct' then -amount else amount end;
  end if;
  if not weir_private.passes_guard(v_account, v_change, allow_overdraft) then
    return weir_private.refuse_change(v_account, v_change, raising);
  end if;

  if v_change = 0 then
    v_result := weir_private.credit_accepted(v_account, 0, null);
  elsif expires_at is not null then
    v_result := weir_private.append_grant(v_account, v_change, description, metadata, expires_at);
  else
    v_result := weir_private.append_entry(v_account, operation, v_change, description, metadata);
    if v_account.has_grants and v_change < 0 then
      perform weir_private.spend_grants(v_account, v_result.balance);
    end if;
  end if;

  if idempotency_key is not null then
    perform weir_private.remember(owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return v_result;
end
$$;

-- The public faces of change_credits. The planner inlines them, so they cost nothing.

create function weir.add_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  expires_at timestamptz default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'add', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  null, expires_at, current_user, raising => true);

comment on function weir.add_credits is
'Adds a positive amount. With `expires_at`, what is left of it then leaves the balance.';

create function weir.deduct_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'deduct', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.deduct_credits is
'Deducts a positive amount. Raises WR001 if that would leave the bucket below its minimum.';

create function weir.try_deduct_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'deduct', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_deduct_credits is
'Like weir.deduct_credits, but returns a refusal as a row with `ok` false.';

create function weir.modify_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'modify', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.modify_credits is
'Applies a signed, non-zero amount. A negative one meets the guard.';

create function weir.try_modify_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'modify', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_modify_credits is
'Like weir.modify_credits, but returns a refusal as a row with `ok` false.';

create function weir.set_credits(
  owner text, balance bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'set', owner collate "C", balance, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.set_credits is
'Appends the difference to the given balance, if any. A negative difference meets the guard.';

create function weir.try_set_credits(
  owner text, balance bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'set', owner collate "C", balance, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_set_credits is
'Like weir.set_credits, but returns a refusal as a row with `ok` false.';

create function weir.credit_balance(
  owner text, bucket text default 'default', as_of timestamptz default null
) returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_at timestamptz := coalesce(as_of, weir_private.now());
  v_balance bigint;
  v_has_expired boolean;
begin
  select ledger.balance,
         exists (select from weir_private.credit_grants g
                 where g.owner = v_owner and g.live and g.expires_at <= v_at)
  into v_balance, v_has_expired
  from weir_private.ledger_sum(v_owner, v_bucket, coalesce(as_of, 'infinity')) ledger;

  if v_has_expired then
    return v_balance - (select coalesce(sum(d.amount), 0)
                        from weir_private.due_expiries(v_owner, v_at) d where d.bucket = v_bucket);
  end if;
  return v_balance;
end
$$;

comment on function weir.credit_balance is
'A bucket''s balance, now or at `as_of`; 0 for an unknown owner. Takes no lock, and costs the same
however long the ledger is.';

create function weir.credit_available(owner text, bucket text default 'default') returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return (weir_private.view_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket),
    weir_private.now())).available;
end
$$;

comment on function weir.credit_available is 'A bucket''s balance less its open holds.';

-- Hops through the index from one bucket to the next, without reading their entries.
create function weir.credit_buckets(owner text) returns setof text
language sql stable security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
  with recursive hops (owner, bucket) as (
    select weir_private.valid_key('owner', owner) collate "C", '' collate "C"
    union all
    select hops.owner,
           (select e.bucket from weir_private.credit_entries e
            where e.owner = hops.owner and e.bucket > hops.bucket order by e.bucket limit 1)
    from hops where hops.bucket is not null
  )
  select bucket from hops where bucket <> ''
$$;

comment on function weir.credit_buckets is 'The buckets in which an owner has entries, in order.';

create function weir.credit_total(
  owner text, buckets text[] default null, as_of timestamptz default null
) returns numeric
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select coalesce(sum(weir.credit_balance(owner, bucket, as_of)), 0)
  from weir.credit_buckets(owner) bucket
  where buckets is null or bucket = any (buckets collate "C")
$$;

comment on function weir.credit_total is 'The sum of the named buckets, or of all of an owner''s.';

create type weir.statement_line as (
  entry_id bigint,
  bucket text,
  amount bigint,
  balance bigint,
  kind text,
  description text,
  metadata jsonb,
  created_at timestamptz
);

comment on type weir.statement_line is 'An entry, with the balance that it left.';

create function weir.credit_statement(
  owner text,
  bucket text default 'default',
  after_entry_id bigint default null,
  max_entries integer default 100,
  newest_first boolean default false
) returns setof weir.statement_line
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_count bigint := weir_private.valid_number('max_entries', coalesce(max_entries, 100), 1, 10000);
  v_time timestamptz := case when newest_first then 'infinity'::timestamptz else '-infinity' end;
  v_id bigint := coalesce(after_entry_id, 0);
begin
  if v_id <> 0 then
    v_time := (weir_private.find_entry(v_owner, v_id)).created_at;
  end if;

  return query
  with page as (
    (select e.* from weir_private.credit_entries e
     where e.owner = v_owner and e.bucket = v_bucket and newest_first is not true
       and (e.created_at, e.entry_id) > (v_time, v_id)
     order by e.created_at, e.entry_id limit v_count)
    union all
    (select e.* from weir_private.credit_entries e
     where e.owner = v_owner and e.bucket = v_bucket and newest_first
       and (e.created_at, e.entry_id) < (v_time, v_id)
     order by e.created_at desc, e.entry_id desc limit v_count)
  ), opening as materialized (
    select ledger.balance
    from (select min(p.created_at), min(p.entry_id) from page p) first (created_at, entry_id),
         weir_private.ledger_sum(v_owner, v_bucket, first.created_at, first.entry_id - 1) ledger
  )
  select p.entry_id, p.bucket collate "default", p.amount,
         (opening.balance + sum(p.amount) over (order by p.entry_id))::bigint,
         p.kind, p.description, p.metadata, p.created_at
  from page p, opening
  order by case when newest_first then -p.entry_id else p.entry_id end;
end
$$;

comment on function weir.credit_statement is
'A page of a bucket''s entries with a running balance. For the next page, pass the last line''s id
as `after_entry_id`. Expired credit gets its line with the owner''s next write, or the sweep.';

create type weir.hold_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  hold_id bigint,
  expires_at timestamptz
);

comment on type weir.hold_result is
'The columns of weir.credit_result, and the hold. A hold writes no entry, so `entry_id` is null.';

-- Sets aside the grants that a deduction of this amount would have taken.
create function weir_private.pin_grants(
  account weir_private.account, amount bigint, held_until timestamptz
) returns void language plpgsql as $$
begin
  insert into weir_private.credit_pins (owner, grant_id, hold_id, amount, held_until)
  select account.owner, g.grant_id, account.next_id, least(g.ends, amount) - g.starts, held_until
  from weir_private.grants_in_line(account.owner, account.bucket, account.at) g
  where g.starts < amount;
end
$$;

create function weir_private.place_hold(
  owner text, amount bigint, ttl interval, bucket text, description text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, caller name, raising boolean
) returns weir.hold_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_account weir_private.account;
  v_request jsonb;
  v_result weir.hold_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  ttl := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  perform weir_private.check_write(description, metadata, idempotency_key, allow_overdraft, caller);

  v_account := weir_private.open_account(
    weir_private.valid_key('owner', owner), weir_private.bucket_or_default(bucket));
  v_request := weir_private.credit_request('hold', v_account.bucket, amount);
  v_result := weir_private.replay(v_result, owner, idempotency_key, v_request);
  if v_result.replayed then
    return v_result;
  end if;

  if not weir_private.passes_guard(v_account, -amount, allow_overdraft) then
    select *, null::bigint, null::timestamptz into v_result
    from weir_private.refuse_change(v_account, -amount, raising);
    return v_result;
  end if;
  perform weir_private.checked_bigint(v_account.available::numeric - amount);

  v_result := (true, null, -amount, v_account.available, v_account.minimum_balance,
               v_account.balance, false, v_account.next_id,
               weir_private.add_utc(v_account.at, ttl));
  perform weir_private.note_extras(owner, v_account.bucket);
  insert into weir_private.credit_holds values (
    owner, v_result.hold_id, v_account.bucket, amount, description, metadata, v_account.at,
    v_result.expires_at);
  if v_account.has_grants then
    perform weir_private.pin_grants(v_account, amount, v_result.expires_at);
  end if;

  perform weir_private.remember(owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

create function weir.hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.hold_result language sql
return weir_private.place_hold(
  owner collate "C", amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
  current_user, raising => true);

comment on function weir.hold_credits is
'Reserves an amount until it is captured or released, or `ttl` passes. That lowers what is
available, but not the balance. Raises WR001 if a deduction of the amount would be refused.';

create function weir.try_hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.hold_result language sql
return weir_private.place_hold(
  owner collate "C", amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
  current_user, raising => false);

comment on function weir.try_hold_credits is
'Like weir.hold_credits, but returns a refusal as a row with `ok` false.';

-- Locks the owner first, so that the hold cannot change after it is read.
create function weir_private.lock_hold(owner text, hold_id bigint)
returns weir_private.credit_holds language plpgsql as $$
declare
  v_hold weir_private.credit_holds;
begin
  hold_id := weir_private.valid_number('hold_id', hold_id, 1);
  perform weir_private.lock_owner(weir_private.valid_key('owner', owner), ids => 0);

  select * into v_hold from weir_private.credit_holds h
  where h.owner = lock_hold.owner and h.hold_id = lock_hold.hold_id;
  if not found then
    perform weir_private.bad_argument(
      'unknown_hold', format('%s has no hold %s', weir_private.quoted(owner), hold_id));
  end if;
  return v_hold;
end
$$;

create function weir_private.reject_settled(hold weir_private.credit_holds) returns void
language sql as $$
  select weir_private.bad_argument(
    'hold_settled',
    format('hold %s was already %s', hold.hold_id,
           case hold.captured when 0 then 'released' else 'captured for ' || hold.captured end),
    jsonb_build_object('hold_id', hold.hold_id, 'captured', hold.captured))
$$;

create function weir.extend_hold(owner text, hold_id bigint, ttl interval) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_ttl interval := weir_private.valid_duration('ttl', ttl);
  v_hold weir_private.credit_holds := weir_private.lock_hold(owner collate "C", hold_id);
  v_now timestamptz := weir_private.now();
  v_until timestamptz := greatest(v_hold.expires_at, weir_private.add_utc(v_now, v_ttl));
begin
  if v_hold.captured is not null then
    perform weir_private.reject_settled(v_hold);
  elsif v_now >= v_hold.expires_at then
    perform weir_private.bad_argument(
      'hold_lapsed',
      format('hold %s lapsed at %s', hold_id, weir_private.utc_text(v_hold.expires_at)));
  end if;

  update weir_private.credit_holds h set expires_at = v_until
  where h.owner = v_hold.owner and h.hold_id = v_hold.hold_id;
  update weir_private.credit_pins p set held_until = v_until
  where p.owner = v_hold.owner and p.hold_id = v_hold.hold_id;
  return v_until;
end
$$;

comment on function weir.extend_hold is
'Keeps an open hold for at least `ttl` from now, and returns when it will lapse.';

create view weir.credit_holds as
select
  owner, hold_id, bucket, amount,
  case
    when captured > 0 then 'captured'
    when captured = 0 then 'released'
    when expires_at <= (select weir_private.now()) then 'lapsed'
    else 'open'
  end as status,
  captured, description, metadata, created_at, expires_at
from weir_private.credit_holds;

comment on view weir.credit_holds is 'Every hold. `status` is open, lapsed, captured or released.';

-- Settling a hold. A release is a capture of nothing.
create function weir_private.settle_hold(
  owner text, hold_id bigint, amount bigint, allow_overdraft boolean, description text,
  metadata jsonb, caller name, raising boolean
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_hold weir_private.credit_holds;
  v_account weir_private.account;
  v_covered bigint;
  v_result weir.credit_result;
begin
  perform weir_private.check_write(description, metadata, null, allow_overdraft, caller);

  v_hold := weir_private.lock_hold(owner, hold_id);
  amount := weir_private.valid_number('amount', coalesce(amount, v_hold.amount), 0);
  if v_hold.captured = amount then
    return jsonb_populate_record(v_result, v_hold.settlement || '{"replayed": true}');
  elsif v_hold.captured is not null then
    perform weir_private.reject_settled(v_hold);
  end if;

  -- What the hold covers passed the guard when it was placed. A lapsed hold covers nothing.
  v_account := weir_private.open_account(owner, v_hold.bucket);
  v_covered := case when v_account.at < v_hold.expires_at then v_hold.amount else 0 end;
  v_account.available := v_account.available + v_covered;
  if amount > v_covered and not weir_private.passes_guard(v_account, -amount, allow_overdraft) then
    return weir_private.refuse_change(v_account, -amount, raising);
  end if;

  delete from weir_private.credit_pins p
  where p.owner = v_hold.owner and p.hold_id = v_hold.hold_id;
  if amount = 0 then
    v_result := weir_private.credit_accepted(v_account, 0, null);
  else
    v_result := weir_private.append_entry(
      v_account, 'capture', -amount, coalesce(description, v_hold.description),
      coalesce(metadata, v_hold.metadata), refers_to => hold_id);
  end if;
  if v_account.has_grants then
    perform weir_private.spend_grants(v_account, v_result.balance);
    v_result.balance := weir_private.balance_after_expiries(v_account);
  end if;

  update weir_private.credit_holds h
  set captured = settle_hold.amount, settlement = to_jsonb(v_result)
  where h.owner = v_hold.owner and h.hold_id = v_hold.hold_id;
  return v_result;
end
$$;

create function weir.capture_hold(
  owner text, hold_id bigint, amount bigint default null, allow_overdraft boolean default null,
  description text default null, metadata jsonb default null
) returns weir.credit_result language sql
return weir_private.settle_hold(
  owner collate "C", hold_id, amount, allow_overdraft, description, metadata, current_user,
  raising => true);

comment on function weir.capture_hold is
'Deducts `amount`, by default all that was held, and frees the rest. Any excess over the hold meets
the guard, and so does everything once the hold has lapsed; a refusal raises WR001 and leaves the
hold as it was. The same settlement again is a replay.';

create function weir.try_capture_hold(
  owner text, hold_id bigint, amount bigint default null, allow_overdraft boolean default null,
  description text default null, metadata jsonb default null
) returns weir.credit_result language sql
return weir_private.settle_hold(
  owner collate "C", hold_id, amount, allow_overdraft, description, metadata, current_user,
  raising => false);

comment on function weir.try_capture_hold is
'Like weir.capture_hold, but returns a refusal as a row with `ok` false.';

create function weir.release_hold(owner text, hold_id bigint) returns weir.credit_result
language sql
return weir.capture_hold(owner, hold_id, 0);

comment on function weir.release_hold is 'Frees all of a hold.';

-- How much of an entry has been undone by entries of one kind.
create function weir_private.reversed(entry weir_private.credit_entries, kind text) returns numeric
language sql stable as $$
  select coalesce(abs(sum(e.amount)), 0) from weir_private.credit_entries e
  where e.owner = entry.owner and e.refers_to = entry.entry_id and e.kind = reversed.kind
$$;

-- Gives the stretch from `starts` to `ends` of a deduction back to the grants that paid for it.
create function weir_private.return_to_grants(
  account weir_private.account, deduction_id bigint, starts numeric, ends numeric
) returns void language plpgsql as $$
begin
  perform weir_private.record_draws(array(
    select (account.owner, account.next_id, paid.grant_id, false,
            least(paid.upto, ends) - greatest(paid.upto - paid.size, starts)
           )::weir_private.credit_draws
    from (
      select d.grant_id, -sum(d.amount) as size,
             -sum(sum(d.amount)) over (order by g.expires_at, d.grant_id) as upto
      from weir_private.credit_draws d
      join weir_private.credit_grants g on g.owner = d.owner and g.grant_id = d.grant_id
      where d.owner = account.owner and d.entry_id = deduction_id
      group by g.expires_at, d.grant_id
    ) paid
    where paid.upto - paid.size < ends and starts < paid.upto));
end
$$;

create function weir.refund_credits(
  owner text, entry_id bigint, amount bigint default null, description text default null,
  metadata jsonb default null, idempotency_key text default null
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_deduction weir_private.credit_entries := weir_private.find_entry(v_owner, entry_id);
  v_request jsonb := weir_private.credit_request('refund', null, amount, entry_id::text);
  v_account weir_private.account;
  v_refundable numeric;
  v_result weir.credit_result;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key),
          weir_private.valid_number('amount', coalesce(amount, 1), 1);
  if v_deduction.amount > 0 or v_deduction.kind not in ('deduct', 'modify', 'set', 'capture') then
    perform weir_private.bad_argument(
      'not_a_deduction', format('entry %s is not a deduction, so it has no refund', entry_id));
  end if;

  v_account := weir_private.open_account(v_owner, v_deduction.bucket);
  v_result := weir_private.replay(v_result, v_owner, idempotency_key collate "C", v_request);
  if v_result.replayed then
    return v_result;
  end if;

  v_refundable := -v_deduction.amount::numeric - weir_private.reversed(v_deduction, 'refund');
  amount := coalesce(amount, v_refundable);
  if amount not between 1 and v_refundable then
    perform weir_private.bad_argument(
      'refund_too_large', format('entry %s has %s left to refund', entry_id, v_refundable),
      jsonb_build_object('refundable', v_refundable));
  end if;

  -- The last credit spent comes back first, as if the deduction had been that much smaller.
  v_result := weir_private.append_entry(
    v_account, 'refund', amount, description, metadata, refers_to => entry_id);
  perform weir_private.return_to_grants(v_account, entry_id, v_refundable - amount, v_refundable);
  perform weir_private.cover_debt(
    v_owner, v_account.bucket, v_result.entry_id, v_result.balance, v_account.at);
  v_result.balance := weir_private.balance_after_expiries(v_account);

  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

comment on function weir.refund_credits is
'Gives back part of one deduction, by default all that is left of it. Refunds never add up to more
than the deduction, and refunded credit keeps the expiry that it had.';

-- Credit that does not expire is spent oldest first, so what the bucket has of it belongs to the
-- newest such additions. `lasting` is this addition's size, and `newer` that of the ones after it.
create function weir_private.left_of_addition(
  owner text, bucket text, entry_id bigint, lasting numeric, newer numeric
) returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_now timestamptz := weir_private.now();
begin
  return coalesce(
    (select g.remaining - (select coalesce(sum(d.amount), 0)
                           from weir_private.due_expiries(g.owner, v_now) d
                           where d.grant_id = g.grant_id)
     from weir_private.credit_grants g
     where g.owner = left_of_addition.owner and g.grant_id = left_of_addition.entry_id),
    (select greatest(least(ledger.balance - expiring.total - newer, lasting), 0)
     from weir_private.ledger_sum(owner, bucket) ledger,
          (select coalesce(sum(g.remaining), 0)
           from weir_private.live_grants(owner, bucket, v_now) g) expiring (total)));
end
$$;

-- `lasting` is an addition's size, less what was revoked, if it does not expire.
create view weir_private.additions as
select
  e.owner, e.entry_id, e.bucket, e.amount, e.description, e.metadata, e.created_at, e.expires_at,
  case when e.expires_at is null then e.amount + (
    select coalesce(sum(r.amount), 0) from weir_private.credit_entries as r
    where r.owner = e.owner and r.refers_to = e.entry_id and r.kind = 'revoke'
  ) else 0 end as lasting
from weir_private.credit_entries as e
where e.amount > 0 and e.kind <> 'refund';

create view weir.credit_grants as
select
  owner, entry_id, bucket, amount,
  weir_private.left_of_addition(owner, bucket, entry_id, lasting, newer) as remaining,
  expires_at, description, metadata, created_at
from (
  select *, sum(lasting) over (partition by owner, bucket order by entry_id desc) - lasting as newer
  from weir_private.additions
) as ranked;

comment on view weir.credit_grants is
'Every addition, with what is left of it now. `expires_at` is null if it does not expire.';

create function weir.revoke_grant(
  owner text, entry_id bigint, amount bigint default null, description text default null,
  metadata jsonb default null, idempotency_key text default null
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_addition weir_private.credit_entries := weir_private.find_entry(v_owner, entry_id);
  v_request jsonb := weir_private.credit_request('revoke', null, amount, entry_id::text);
  v_account weir_private.account;
  v_left bigint;
  v_result weir.credit_result;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key),
          weir_private.valid_number('amount', coalesce(amount, 1), 1);

  v_account := weir_private.open_account(v_owner, v_addition.bucket);
  v_result := weir_private.replay(v_result, v_owner, idempotency_key collate "C", v_request);
  if v_result.replayed then
    return v_result;
  end if;

  select weir_private.left_of_addition(a.owner, a.bucket, a.entry_id, a.lasting, (
           select coalesce(sum(n.lasting), 0) from weir_private.additions n
           where a.lasting > 0 and n.owner = a.owner and n.bucket = a.bucket
             and n.entry_id > a.entry_id))
  into v_left
  from weir_private.additions a where a.owner = v_owner and a.entry_id = v_addition.entry_id;
  if not found then
    perform weir_private.bad_argument(
      'not_an_addition', format('entry %s is not an addition, so it cannot be revoked', entry_id));
  elsif amount > v_left then
    perform weir_private.bad_argument(
      'revocation_too_large', format('only %s is left of entry %s', v_left, entry_id),
      jsonb_build_object('remaining', v_left));
  end if;

  amount := coalesce(amount, v_left);
  if amount = 0 then
    v_result := weir_private.credit_accepted(v_account, 0, null);
  else
    v_result := weir_private.append_entry(
      v_account, 'revoke', -amount, description, metadata, refers_to => entry_id);
    perform weir_private.record_draws(array[
      (v_owner, v_result.entry_id, entry_id, false, -amount)::weir_private.credit_draws])
    where v_addition.expires_at is not null;
  end if;

  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

comment on function weir.revoke_grant is
'Takes back what is left of one addition, or `amount` of that, and leaves the others alone. Neither
the guard nor a hold stands in its way. What was already spent stays spent.';

create type weir.transfer_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  to_entry_id bigint
);

comment on type weir.transfer_result is
'The columns of weir.credit_result for the sender, and the entry that the receiver got.';

-- The credit that neither expires nor is held; null if the bucket has no expiring credit.
create function weir_private.transferable(account weir_private.account) returns bigint
language sql stable as $$
  select greatest(least(account.available - sum(g.free), account.balance - sum(g.remaining)), 0)
  from weir_private.live_grants(account.owner, account.bucket, account.at) g
  having count(*) > 0
$$;

create function weir_private.transfer(
  from_owner text, to_owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.transfer_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_from weir_private.account;
  v_to weir_private.account;
  v_request jsonb;
  v_transferable bigint;
  v_result weir.transfer_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  bucket := weir_private.bucket_or_default(bucket);
  perform weir_private.valid_notes(description, metadata, idempotency_key);
  if weir_private.valid_key('from_owner', from_owner)
     = weir_private.valid_key('to_owner', to_owner) then
    perform weir_private.bad_argument('same_owner', 'a transfer needs two different owners');
  end if;

  -- In sorted order, so that transfers in opposite directions cannot deadlock.
  perform weir_private.lock_owner(least(from_owner, to_owner), ids => 0);
  perform weir_private.lock_owner(greatest(from_owner, to_owner), ids => 0);
  v_from := weir_private.open_account(from_owner, bucket);
  v_request := weir_private.credit_request('transfer', bucket, amount, to_owner);
  v_result := weir_private.replay(v_result, from_owner, idempotency_key, v_request);
  if v_result.replayed then
    return v_result;
  end if;

  v_transferable := weir_private.transferable(v_from);
  if amount > v_transferable or not weir_private.passes_guard(v_from, -amount, allow_overdraft) then
    v_from.available := least(v_from.available, v_transferable);
    select *, null::bigint into v_result from weir_private.refuse_change(v_from, -amount, raising);
    return v_result;
  end if;

  v_to := weir_private.open_account(to_owner, bucket);
  perform weir_private.append_entry(
    v_to, 'transfer', amount, description, metadata,
    refers_to => v_from.next_id, other_owner => from_owner);
  select *, v_to.next_id into v_result from weir_private.append_entry(
    v_from, 'transfer', -amount, description, metadata,
    refers_to => v_to.next_id, other_owner => to_owner);

  perform weir_private.remember(from_owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

create function weir.transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.transfer_result language sql
return weir_private.transfer(
  from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, raising => true);

comment on function weir.transfer_credits is
'Moves credit that does not expire to the same bucket of another owner, as two linked entries.
Raises WR001 if the sender lacks it. The idempotency key belongs to the sender.';

create function weir.try_transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.transfer_result language sql
return weir_private.transfer(
  from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, raising => false);

comment on function weir.try_transfer_credits is
'Like weir.transfer_credits, but returns a refusal as a row with `ok` false.';

-- The first half of a batch: parse the changes, lock their owners, and decide each in memory, with
-- the guard that single calls use.

create type weir_private.batch_change as (
  owner text collate "C",
  bucket text collate "C",
  amount bigint,
  description text,
  metadata jsonb,
  idempotency_key text collate "C",
  allow_overdraft boolean
);

create type weir_private.batch_outcome as (
  place integer,
  change weir_private.batch_change,
  at timestamptz,
  result weir.credit_result
);

create function weir_private.parse_changes(changes jsonb) returns weir_private.batch_change[]
language plpgsql as $$
declare
  v_item jsonb;
  v_place integer;
  v_change weir_private.batch_change;
  v_changes weir_private.batch_change[] := array[]::weir_private.batch_change[];
  v_detail text;
begin
  for v_item, v_place in
    select item, place::integer
    from jsonb_array_elements(weir_private.valid_batch('changes', changes))
      with ordinality i (item, place)
  loop
    v_item := weir_private.valid_item(
      v_item, '{owner,amount,description,bucket,metadata,idempotency_key,allow_overdraft}');
    v_change := (
      v_item ->> 'owner', v_item ->> 'bucket', (v_item ->> 'amount')::bigint,
      v_item ->> 'description', nullif(v_item -> 'metadata', 'null'), v_item ->> 'idempotency_key',
      (v_item ->> 'allow_overdraft')::boolean)::weir_private.batch_change;
    v_change.bucket := weir_private.bucket_or_default(v_change.bucket);
    if weir_private.valid_key('owner', v_change.owner) is not null
       and weir_private.valid_amount('modify', v_change.amount) is not null
       and weir_private.valid_notes(
         v_change.description, v_change.metadata, v_change.idempotency_key) then
      v_changes[v_place] := v_change;
    end if;
  end loop;
  return v_changes;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('change', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

-- The first result of the change's key, from earlier in this batch or from an earlier call.
create function weir_private.replay_change(
  change weir_private.batch_change, earlier weir_private.batch_outcome
) returns weir.credit_result language plpgsql as $$
declare
  v_request jsonb := weir_private.credit_request('modify', change.bucket, change.amount);
  v_result weir.credit_result := earlier.result;
begin
  if earlier.place is null then
    return weir_private.replay(v_result, change.owner, change.idempotency_key, v_request);
  end if;
  perform weir_private.require_same_request(
    change.idempotency_key,
    weir_private.credit_request('modify', (earlier.change).bucket, (earlier.change).amount),
    v_request);
  v_result.replayed := true;
  return v_result;
end
$$;

-- Goes owner by owner, in lock order, and through each owner's changes in the order given.
create function weir_private.decide_changes(changes weir_private.batch_change[])
returns weir_private.batch_outcome[] language plpgsql as $$
declare
  v_step record;
  v_place integer;
  v_change weir_private.batch_change;
  v_account weir_private.account;
  v_accounts weir_private.account[];
  v_key_places integer[];  -- where in this batch each key was used up
  v_now timestamptz;
  v_id bigint;
  v_result weir.credit_result;
  v_outcomes weir_private.batch_outcome[] :=
    array_fill(null::weir_private.batch_outcome, array[cardinality(changes)]);
  v_detail text;
begin
  for v_step in
    select c.ordinality as place,
           row_number() over (partition by c.owner order by c.ordinality) = 1 as opens_owner,
           count(*) over (partition by c.owner) as owner_changes,
           dense_rank() over (order by c.owner, c.bucket)::integer as account,
           dense_rank() over (order by c.owner, c.idempotency_key)::integer as key
    from unnest(changes) with ordinality c
    order by c.owner, c.ordinality
  loop
    v_place := v_step.place;
    v_change := changes[v_place];
    if v_step.opens_owner then
      v_account := weir_private.open_account(v_change.owner, v_change.bucket, v_step.owner_changes);
      v_now := v_account.at;
      v_id := v_account.next_id;
    else
      v_account := coalesce(
        v_accounts[v_step.account],
        weir_private.view_account(v_change.owner, v_change.bucket, v_now));
      v_id := v_id + 1;
    end if;

    v_result := case when v_change.idempotency_key is not null then
      weir_private.replay_change(v_change, v_outcomes[v_key_places[v_step.key]]) end;
    if v_result.replayed is null then
      if weir_private.passes_guard(v_account, v_change.amount, v_change.allow_overdraft) then
        v_result := weir_private.credit_accepted(v_account, v_change.amount, v_id);
        v_account.balance := v_result.balance;
        v_account.available := v_account.available + v_change.amount;
        v_key_places[v_step.key] := v_place;
      else
        v_result := weir_private.credit_refused(v_account, v_change.amount);
      end if;
    end if;
    v_accounts[v_step.account] := v_account;
    v_outcomes[v_place] := (v_place, v_change, v_now, v_result)::weir_private.batch_outcome;
  end loop;
  return v_outcomes;
exception when data_exception or sqlstate 'WR101' then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('change', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

create type weir.batch_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  position integer,
  refused boolean
);

comment on type weir.batch_result is
'The columns of weir.credit_result, and the change''s position, from 1. `refused` marks the changes
that the guard turned down; in an atomic batch one of those makes `ok` false for all.';

-- What spend_grants does for one entry, for a bucket's share of a batch.
create function weir_private.spend_grants_in_batch(
  owner text, bucket text, at timestamptz, entry_ids bigint[], balances bigint[]
) returns void language plpgsql as $$
declare
  v_entry record;
  v_left numeric;
begin
  perform weir_private.draw_on_grants(owner, bucket, entry_ids[1], at);
  for v_entry in select * from unnest(entry_ids, balances) e (entry_id, balance) loop
    if v_left is null or v_entry.balance < v_left then
      perform weir_private.cover_debt(owner, bucket, v_entry.entry_id, v_entry.balance, at);
      v_left := (select sum(g.remaining) from weir_private.live_grants(owner, bucket, at) g);
      exit when v_left is null;
    end if;
  end loop;
end
$$;

create function weir_private.write_changes(outcomes weir_private.batch_outcome[]) returns void
language plpgsql as $$
declare
  v_share record;
begin
  for v_share in
    with accepted as (
      select (o.change).*, o.at, o.result from unnest(outcomes) o
      where (o.result).ok and not (o.result).replayed
    ), entries as (
      insert into weir_private.credit_entries
        (owner, entry_id, bucket, amount, kind, description, metadata, created_at)
      select owner, (result).entry_id, bucket, amount, 'modify', description, metadata, at
      from accepted
    ), requests as (
      insert into weir_private.credit_requests
      select owner, idempotency_key, weir_private.credit_request('modify', bucket, amount),
             to_jsonb(result)
      from accepted where idempotency_key is not null
    )
    select a.owner, a.bucket, a.at, array_agg((result).entry_id order by (result).entry_id) as ids,
           array_agg((result).balance order by (result).entry_id) as balances,
           exists (select from weir_private.credit_grants g
                   where g.owner = a.owner and g.bucket = a.bucket and g.live) as has_grants
    from accepted a group by a.owner, a.bucket, a.at
  loop
    perform weir_private.append_subtotals(v_share.owner, v_share.bucket);
    if v_share.has_grants then
      perform weir_private.spend_grants_in_batch(
        v_share.owner, v_share.bucket, v_share.at, v_share.ids, v_share.balances);
    end if;
  end loop;
end
$$;

create function weir_private.modify_batch(changes jsonb, atomic boolean, raising boolean)
returns setof weir.batch_result
language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_outcomes weir_private.batch_outcome[] :=
    weir_private.decide_changes(weir_private.parse_changes(changes));
  v_refusal jsonb;
begin
  if atomic then
    select jsonb_build_object('position', o.place) || weir_private.shortfall(
             (o.change).owner, (o.change).bucket, r.requested, r.available, r.minimum_balance)
    into v_refusal
    from unnest(v_outcomes) o, lateral (select (o.result).*) r
    where not r.ok limit 1;
  end if;

  if v_refusal is null then
    perform weir_private.write_changes(v_outcomes);
    return query select (o.result).*, o.place, not (o.result).ok from unnest(v_outcomes) o;
  elsif raising then
    perform weir_private.fail_at(
      'change', (v_refusal -> 'position')::integer, 'WR001', v_refusal ->> 'message',
      (v_refusal - 'message')::text);
  else
    return query
    select false, null::bigint, r.requested, r.available, r.minimum_balance,
           case when not r.ok then r.balance end, false, o.place, not r.ok
    from unnest(v_outcomes) o, lateral (select (o.result).*) r;
  end if;
end
$$;

create function weir.modify_credits_batch(changes jsonb, atomic boolean default false)
returns setof weir.batch_result
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select * from weir_private.modify_batch(changes, atomic, raising => true)
$$;

comment on function weir.modify_credits_batch is
'Applies up to 10,000 changes as if in the order given, and returns a row for each. A change is an
object with the arguments of weir.modify_credits. A refused change has `ok` false, and the others go
ahead; with `atomic`, it raises WR001 and none does.';

create function weir.try_modify_credits_batch(changes jsonb, atomic boolean default false)
returns setof weir.batch_result
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select * from weir_private.modify_batch(changes, atomic, raising => false)
$$;

comment on function weir.try_modify_credits_batch is
'Like weir.modify_credits_batch, but a refused atomic batch returns its rows, all with `ok` false.';

-- A money bucket is an ordinary bucket whose amounts are minor units of one currency.
create table weir_private.credit_currencies (
  bucket text collate "C" primary key,
  currency text collate "C" not null,
  scale integer not null
);

create view weir.money_buckets as
select bucket, currency, scale from weir_private.credit_currencies;

comment on view weir.money_buckets is 'What weir.configure_money has set.';

create function weir.configure_money(bucket text, currency text, scale integer) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_new weir_private.credit_currencies := (
    weir_private.valid_name('bucket', bucket), weir_private.valid_name('currency', currency),
    weir_private.valid_number('scale', scale, 0, 18));
begin
  if exists (select from weir_private.credit_currencies c where c = v_new) then
    return;
  end if;
  perform weir_private.require_read_committed('setting a currency');

  -- The delete waits for money calls in progress, and fails those that have an older snapshot.
  delete from weir_private.credit_currencies c where c.bucket = v_new.bucket;
  if exists (select from weir_private.credit_entries e where e.bucket = v_new.bucket) then
    perform weir_private.bad_argument(
      'currency_fixed',
      format('bucket %s has entries, so its currency and scale are fixed',
             weir_private.quoted(bucket)));
  end if;
  insert into weir_private.credit_currencies values (v_new.*);
end
$$;

comment on function weir.configure_money is
'Gives a bucket, for all owners, a currency and a number of decimals. They are fixed once the bucket
has entries.';

-- The value of 1 in the ledger, such as 0.01.
create function weir_private.minor_unit(bucket text, currency text) returns numeric
language plpgsql stable as $$
declare
  v_kept weir_private.credit_currencies;
begin
  select * into v_kept from weir_private.credit_currencies c where c.bucket = minor_unit.bucket;
  if not found then
    perform weir_private.bad_argument(
      'not_a_money_bucket',
      format('bucket %s has no currency; see weir.configure_money', weir_private.quoted(bucket)));
  elsif v_kept.currency <> weir_private.valid_name('currency', currency) then
    perform weir_private.bad_argument(
      'currency_mismatch',
      format('bucket %s holds %s, not %s', weir_private.quoted(bucket),
             weir_private.quoted(v_kept.currency), weir_private.quoted(currency)));
  end if;
  return ('1e-' || v_kept.scale)::numeric;
end
$$;

create function weir_private.in_minor_units(amount numeric, unit numeric) returns bigint
language plpgsql as $$
begin
  if amount in ('NaN', 'Infinity', '-Infinity') then
    perform weir_private.bad_argument(
      'invalid_amount', format('amount must be a finite number, not %s', amount));
  elsif min_scale(amount) > scale(unit) then
    perform weir_private.bad_argument(
      'too_many_decimals',
      format('amount has %s decimals; the bucket keeps %s', min_scale(amount), scale(unit)));
  end if;
  return case when amount is not null then weir_private.checked_bigint(div(amount, unit)) end;
end
$$;

create type weir.money_result as (
  ok boolean,
  entry_id bigint,
  requested numeric,
  available numeric,
  minimum_balance numeric,
  balance numeric,
  replayed boolean,
  currency text
);

comment on type weir.money_result is 'The columns of weir.credit_result in whole currency units.';

create function weir_private.change_money(
  operation text, owner text, amount numeric, currency text, description text, bucket text,
  metadata jsonb, idempotency_key text, allow_overdraft boolean, expires_at timestamptz,
  caller name, raising boolean
) returns weir.money_result
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_bucket text := weir_private.bucket_or_default(bucket);
  v_unit numeric;
  v_result weir.money_result;
begin
  -- Keeps the scale from changing under this call.
  perform from weir_private.credit_currencies c where c.bucket = v_bucket for key share;
  v_unit := weir_private.minor_unit(v_bucket, currency);

  select r.ok, r.entry_id, r.requested * v_unit, r.available * v_unit, r.minimum_balance * v_unit,
         r.balance * v_unit, r.replayed, currency
  into v_result
  from weir_private.change_credits(
    operation, owner, weir_private.in_minor_units(amount, v_unit), description, v_bucket, metadata,
    idempotency_key, allow_overdraft, expires_at, caller, raising => false) r;

  if raising and not v_result.ok then
    perform weir_private.refuse('WR001', weir_private.shortfall(
      owner, v_bucket, v_result.requested, v_result.available, v_result.minimum_balance));
  end if;
  return v_result;
end
$$;

create function weir.money_balance(
  owner text, currency text, bucket text default 'default', as_of timestamptz default null
) returns numeric
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select weir.credit_balance(owner, bucket, as_of)
    * weir_private.minor_unit(weir_private.bucket_or_default(bucket) collate "C", currency)
$$;

comment on function weir.money_balance is 'weir.credit_balance, for a money bucket.';

create function weir.add_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  expires_at timestamptz default null
) returns weir.money_result language sql
return weir_private.change_money(
  'add', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  null, expires_at, current_user, raising => true);

comment on function weir.add_money is 'weir.add_credits, for a money bucket.';

create function weir.deduct_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'deduct', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.deduct_money is 'weir.deduct_credits, for a money bucket.';

create function weir.try_deduct_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'deduct', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_deduct_money is 'weir.try_deduct_credits, for a money bucket.';

create function weir.modify_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'modify', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.modify_money is 'weir.modify_credits, for a money bucket.';

create function weir.try_modify_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'modify', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_modify_money is 'weir.try_modify_credits, for a money bucket.';

create function weir.set_money(
  owner text, balance numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'set', owner collate "C", balance, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.set_money is 'weir.set_credits, for a money bucket.';

create function weir.try_set_money(
  owner text, balance numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'set', owner collate "C", balance, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_set_money is 'weir.try_set_credits, for a money bucket.';

-- The grants that have lost credit by `at` that no entry records yet.
create function weir_private.expired_grants(at timestamptz) returns setof weir_private.credit_grants
language sql stable as $$
  select * from weir_private.credit_grants g
  where g.live and g.expires_at < 'infinity' and g.expires_at <= at
    and g.remaining > (
      select coalesce(sum(p.amount), 0) from weir_private.credit_pins p
      where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > at)
$$;

-- Records the expiries of one owner, and says whether it found one. One owner at a time, so that
-- the sweep never holds two locks. Owners who are busy are left to their own next write.
create function weir_private.sweep_credits(at timestamptz) returns boolean
language plpgsql as $$
declare
  v_owner text collate "C";
begin
  select o.owner into v_owner
  from weir_private.expired_grants(at) g
  join weir_private.credit_owners o on o.owner = g.owner
  order by g.expires_at
  limit 1
  for no key update of o skip locked;

  if not found then
    return false;
  end if;
  perform weir_private.open_account(v_owner, 'default');
  delete from weir_private.credit_pins p where p.owner = v_owner and p.held_until <= at;
  return true;
end
$$;

create type weir.credit_problem as (
  owner text,
  bucket text,
  problem text,
  entry_id bigint,
  expected numeric,
  actual numeric
);

comment on type weir.credit_problem is
'`expected` follows from the ledger, and `actual` is stored. `entry_id` may be a hold''s id.';

-- One branch for each thing that is derived from the ledger. A filter on owner reaches them all.
create view weir_private.credit_problems (owner, bucket, problem, entry_id, expected, actual) as
select s.owner, s.bucket, 'subtotal', s.entry_id, s.expected, s.balance
from (
  select
    owner, bucket, entry_id, max(balance) as balance,
    sum(sum(amount)) over (partition by owner, bucket order by created_at, entry_id) as expected
  from (
    select owner, bucket, created_at, entry_id, amount, null as balance
    from weir_private.credit_entries
    union all
    select owner, bucket, created_at, entry_id, null as amount, balance
    from weir_private.credit_subtotals
  ) as merged
  group by owner, bucket, created_at, entry_id
) as s
where s.balance is not null and s.balance is distinct from s.expected

union all
select e.owner, null, 'version', max(e.entry_id), max(e.entry_id), o.version
from weir_private.credit_entries as e
left join weir_private.credit_owners as o on e.owner = o.owner
group by e.owner, o.version
having coalesce(o.version, 0) < max(e.entry_id)

union all
select extras.owner, extras.bucket, 'extras_in', null, 1, 0
from (
  select owner, bucket from weir_private.credit_holds
  union
  select owner, bucket from weir_private.credit_grants
  union
  select owner, bucket from weir_private.credit_owner_settings
) as extras
left join weir_private.credit_owners as o on extras.owner = o.owner
where (extras.bucket = any (o.extras_in)) is not true

union all
select e.owner, e.bucket, 'grant_remaining', e.entry_id, coalesce(d.total, 0), g.remaining
from weir_private.credit_entries as e
left join weir_private.credit_grants as g
  on e.owner = g.owner and e.entry_id = g.grant_id
    and e.bucket = g.bucket and e.expires_at = g.expires_at
left join (
  select owner, grant_id, sum(amount) as total from weir_private.credit_draws
  group by owner, grant_id
) as d on e.owner = d.owner and e.entry_id = d.grant_id
where e.expires_at is not null and g.remaining is distinct from coalesce(d.total, 0)

union all
select g.owner, g.bucket, 'grant_without_entry', g.grant_id, null, g.remaining
from weir_private.credit_grants as g
left join weir_private.credit_entries as e on g.owner = e.owner and g.grant_id = e.entry_id
where e.expires_at is null

union all
select g.owner, g.bucket, 'grants_exceed_balance', null, ledger.balance, g.total
from (
  select owner, bucket, sum(remaining) as total from weir_private.credit_grants
  group by owner, bucket
) as g
cross join lateral (
  select sum(e.amount) as balance from weir_private.credit_entries as e
  where e.owner = g.owner and e.bucket = g.bucket
) as ledger
where g.total > greatest(ledger.balance, 0)

union all
select d.owner, e.bucket, 'draws', d.entry_id, e.amount, sum(d.amount)
from weir_private.credit_draws as d
left join weir_private.credit_entries as e on d.owner = e.owner and d.entry_id = e.entry_id
group by d.owner, d.entry_id, e.bucket, e.amount, e.kind
having e.amount is null
  or sum(d.amount) not between least(e.amount, 0) and greatest(e.amount, 0)
  or (e.kind in ('expiry', 'revoke') and sum(d.amount) <> e.amount)

union all
select h.owner, h.bucket, 'hold_capture', h.hold_id, -e.amount, h.captured
from weir_private.credit_holds as h
left join weir_private.credit_entries as e
  on h.owner = e.owner and h.hold_id = e.refers_to and e.kind = 'capture'
where coalesce(h.captured, 0) <> coalesce(-e.amount, 0)

union all
select p.owner, h.bucket, 'hold_pins', p.hold_id, h.amount, sum(p.amount)
from weir_private.credit_pins as p
left join weir_private.credit_holds as h
  on p.owner = h.owner and p.hold_id = h.hold_id
    and p.held_until = h.expires_at and h.captured is null
group by p.owner, p.hold_id, h.bucket, h.amount
having sum(p.amount) > coalesce(h.amount, 0)

union all
select e.owner, e.bucket, 'refunds_exceed_deduction', e.entry_id, -e.amount::numeric, sum(r.amount)
from weir_private.credit_entries as r
inner join weir_private.credit_entries as e on r.owner = e.owner and r.refers_to = e.entry_id
where r.kind = 'refund'
group by e.owner, e.entry_id
having sum(r.amount) + e.amount > 0

union all
select e.owner, e.bucket, 'transfer', e.entry_id, -e.amount, other.amount
from weir_private.credit_entries as e
left join weir_private.credit_entries as other
  on e.other_owner = other.owner and e.refers_to = other.entry_id and e.entry_id = other.refers_to
where e.kind = 'transfer' and other.amount is distinct from -e.amount

union all
select
  r.owner, e.bucket, 'idempotency_result', (r.result ->> 'entry_id')::bigint, e.amount,
  (r.result ->> 'requested')::numeric
from weir_private.credit_requests as r
left join weir_private.credit_entries as e
  on r.owner = e.owner and (r.result ->> 'entry_id')::bigint = e.entry_id
where r.result ->> 'entry_id' is not null
  and e.amount is distinct from (r.result ->> 'requested')::bigint;

create function weir.verify_credits(owner text default null) returns setof weir.credit_problem
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_owner text collate "C" := owner;
begin
  return query
  select * from weir_private.credit_problems p where v_owner is null or p.owner = v_owner;
end
$$;

comment on function weir.verify_credits is
'A row for each disagreement between the ledger and anything derived from it, for one owner or for
all. It reads every entry concerned, from one snapshot, and takes no lock.';


-- `sweep_at` is when the sweep should next look at a row. Only the sweep moves it, so the updates
-- on the hot paths touch no indexed column.

-- A bucket's recent hits in slices, oldest first: hits[i] of them stop counting at ends[i].
create table weir_private.rate_buckets (
  key text collate "C" not null,
  per interval not null,
  sweep_at timestamptz not null,
  hits bigint[] not null,
  ends timestamptz[] not null,
  constraint rate_buckets_pkey primary key (key, per)
) with (fillfactor = 50);

create index rate_buckets_due on weir_private.rate_buckets (sweep_at);

-- The lock row of a lease key. Holders have rows of their own, so renewing never waits for it.
create table weir_private.lease_keys (
  key text collate "C" constraint lease_keys_pkey primary key,
  last_token bigint not null,
  sweep_at timestamptz not null
) with (fillfactor = 50);

create index lease_keys_due on weir_private.lease_keys (sweep_at);

create table weir_private.lease_holders (
  key text collate "C" not null,
  token bigint not null,
  acquired_at timestamptz not null,
  expires_at timestamptz not null,
  primary key (key, token)
) with (fillfactor = 50);

create table weir_private.breakers (
  key text collate "C" constraint breakers_pkey primary key,
  failures bigint not null,
  decays_at timestamptz not null,
  sweep_at timestamptz not null
) with (fillfactor = 50);

create index breakers_due on weir_private.breakers (sweep_at);

-- The sliding window, as pure functions of a bucket. A slice spans a twentieth of `per` and counts
-- until its last hit is `per` old. So no span of `per` ever has too many hits, capacity returns at
-- most one slice late, and a bucket has at most 21 slices, however many hits it allows.

create type weir.rate_result as (
  ok boolean,
  remaining bigint,
  retry_at timestamptz,
  reset_at timestamptz
);

comment on type weir.rate_result is
'`retry_at` is when a refused cost will fit; null if it never will. `reset_at` is when every hit so
far will have left the window.';

create function weir_private.judge_hits(
  bucket weir_private.rate_buckets, max_hits bigint, cost bigint, at timestamptz
) returns weir.rate_result language plpgsql immutable as $$
declare
  v_last integer := cardinality(bucket.ends);
  v_room bigint := max_hits;
  v_retry_at timestamptz;
begin
  -- Newest first: the slice that leaves too little room is the one to wait for.
  for i in reverse v_last .. width_bucket(at, bucket.ends) + 1 loop
    v_room := v_room - bucket.hits[i];
    if v_room < cost then
      v_retry_at := coalesce(v_retry_at, bucket.ends[i]);
    end if;
  end loop;
  return (v_room >= cost, greatest(v_room, 0), case when cost <= max_hits then v_retry_at end,
          greatest(bucket.ends[v_last], at))::weir.rate_result;
end
$$;

-- Drops the slices that have ended, and counts the new hits.
create function weir_private.with_hits(
  bucket weir_private.rate_buckets, cost bigint, at timestamptz
) returns weir_private.rate_buckets language plpgsql immutable as $$
declare
  v_first integer := width_bucket(at, bucket.ends) + 1;
  v_last integer := cardinality(bucket.ends);
  v_ends_at timestamptz := weir_private.add_utc(at, bucket.per);
begin
  if v_first <= v_last and bucket.ends[v_last] >= date_bin(
    greatest((v_ends_at - at) / 20, interval '1 microsecond'), v_ends_at, timestamptz 'epoch'
  ) then
    bucket.hits := bucket.hits[v_first:v_last - 1] || (bucket.hits[v_last] + cost);
    bucket.ends := bucket.ends[v_first:v_last - 1] || greatest(bucket.ends[v_last], v_ends_at);
  else
    bucket.hits := bucket.hits[v_first:] || cost;
    bucket.ends := bucket.ends[v_first:] || v_ends_at;
  end if;
  return bucket;
end
$$;

create type weir_private.rate_limit as (
  key text collate "C",
  max_hits bigint,
  per interval,
  cost bigint
);

create function weir_private.valid_rate_limit(key text, max_hits bigint, per interval, cost bigint)
returns weir_private.rate_limit language sql immutable
return row(
  weir_private.valid_key('key', key), weir_private.valid_number('max_hits', max_hits, 0),
  weir_private.valid_duration('per', per), weir_private.valid_number('cost', coalesce(cost, 1), 1)
)::weir_private.rate_limit;

-- A lock is enough here, since every spender goes on to update the row: a rival with an older
-- snapshot then fails with 40001.
create function weir_private.lock_bucket(rate weir_private.rate_limit)
returns weir_private.rate_buckets language plpgsql as $$
declare
  v_bucket weir_private.rate_buckets;
begin
  select * into v_bucket from weir_private.rate_buckets b
  where b.key = rate.key and b.per = rate.per for no key update;

  if not found then
    insert into weir_private.rate_buckets as b
    values (rate.key, rate.per, weir_private.add_utc(weir_private.now(), rate.per), '{}', '{}')
    on conflict on constraint rate_buckets_pkey do update set hits = b.hits
    returning * into v_bucket;
  end if;
  return v_bucket;
end
$$;

-- Spends from a locked bucket if the cost fits.
create function weir_private.spend_from(
  bucket weir_private.rate_buckets, rate weir_private.rate_limit, at timestamptz
) returns weir.rate_result language plpgsql as $$
declare
  v_result weir.rate_result := weir_private.judge_hits(bucket, rate.max_hits, rate.cost, at);
begin
  if not v_result.ok then
    return v_result;
  end if;
  bucket := weir_private.with_hits(bucket, rate.cost, at);
  update weir_private.rate_buckets b set hits = bucket.hits, ends = bucket.ends
  where b.key = rate.key and b.per = rate.per;
  return (true, v_result.remaining - rate.cost, null,
          bucket.ends[cardinality(bucket.ends)])::weir.rate_result;
end
$$;

create function weir_private.peek_rate_limit(rate weir_private.rate_limit, at timestamptz)
returns weir.rate_result language plpgsql stable as $$
begin
  return weir_private.judge_hits(
    coalesce(
      (select b from weir_private.rate_buckets b where b.key = rate.key and b.per = rate.per),
      (rate.key, rate.per, at, '{}', '{}')::weir_private.rate_buckets),
    rate.max_hits, rate.cost, at);
end
$$;

-- A refusal as a denial: `code`, `message` and the figures.
create function weir_private.rate_denial(result weir.rate_result) returns jsonb
language sql stable
return jsonb_strip_nulls(jsonb_build_object(
  'code', 'rate_limited',
  'message', coalesce(
    'rate limit reached; try again at ' || weir_private.utc_text((result).retry_at),
    'the cost is more than the rate limit ever allows'),
  'remaining', (result).remaining,
  'retry_at', weir_private.utc_text((result).retry_at)));

create function weir_private.require_rate(result weir.rate_result) returns weir.rate_result
language plpgsql as $$
begin
  if not result.ok then
    perform weir_private.refuse('WR004', weir_private.rate_denial(result));
  end if;
  return result;
end
$$;

create function weir.try_spend_rate_limit(
  key text, max_hits bigint, per interval, cost bigint default 1
) returns weir.rate_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off as $$
declare
  v_rate weir_private.rate_limit := weir_private.valid_rate_limit(key, max_hits, per, cost);
  v_bucket weir_private.rate_buckets := weir_private.lock_bucket(v_rate);
begin
  return weir_private.spend_from(v_bucket, v_rate, weir_private.now());
end
$$;

comment on function weir.try_spend_rate_limit is
'Like weir.spend_rate_limit, but returns a refusal as a row with `ok` false.';

create function weir.spend_rate_limit(
  key text, max_hits bigint, per interval, cost bigint default 1
) returns weir.rate_result
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  return weir_private.require_rate(weir.try_spend_rate_limit(key, max_hits, per, cost));
end
$$;

comment on function weir.spend_rate_limit is
'Counts `cost` hits, unless some span of `per` would then have more than `max_hits`; that raises
WR004 and spends nothing. Each `per` of a key is a bucket of its own.';

create function weir.check_rate_limit(
  key text, max_hits bigint, per interval, cost bigint default 1
) returns weir.rate_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
begin
  return weir_private.peek_rate_limit(
    weir_private.valid_rate_limit(key, max_hits, per, cost), weir_private.now());
end
$$;

comment on function weir.check_rate_limit is
'Whether the cost would fit now, and how many hits remain. Takes no lock and spends nothing.';

create function weir.reset_rate_limit(key text, per interval default null) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
begin
  update weir_private.rate_buckets b set hits = '{}', ends = '{}'
  where b.key = v_key and b.per = coalesce(reset_rate_limit.per, b.per) and b.hits <> '{}';
  return found;
end
$$;

comment on function weir.reset_rate_limit is
'Forgets a key''s hits, for one `per` or for all. Returns whether it had any.';

create view weir.rate_limits as
select b.key, b.per, sum(slice.hits)::bigint as hits, max(slice.ends_at) as reset_at
from weir_private.rate_buckets as b, unnest(b.hits, b.ends) as slice (hits, ends_at)
where slice.ends_at > (select weir_private.now())
group by b.key, b.per;

comment on view weir.rate_limits is 'The buckets that have hits in their window now.';

-- Several rate limits at once: all are spent, or none.

-- In lock order. Limits on the same bucket become one, so that their costs add up.
create function weir_private.merged_rate_limits(rates weir_private.rate_limit[])
returns weir_private.rate_limit[] language sql immutable as $$
  select array(
    select (r.key, min(r.max_hits), r.per, sum(r.cost))::weir_private.rate_limit
    from unnest(rates) r group by r.key, r.per order by r.key, r.per)
$$;

create function weir_private.combined(results weir.rate_result[]) returns weir.rate_result
language sql immutable as $$
  select bool_and(r.ok), min(r.remaining),
         case when bool_and(r.ok or r.retry_at is not null) then max(r.retry_at) end,
         max(r.reset_at)
  from unnest(results) r
$$;

create function weir_private.peek_rate_limits(rates weir_private.rate_limit[], at timestamptz)
returns weir.rate_result language sql stable as $$
  select weir_private.combined(array(
    select weir_private.peek_rate_limit(rate, at)
    from unnest(weir_private.merged_rate_limits(rates)) rate))
$$;

create function weir_private.spend_all(rates weir_private.rate_limit[]) returns weir.rate_result
language plpgsql as $$
declare
  v_buckets weir_private.rate_buckets[];
  v_results weir.rate_result[];
  v_verdict weir.rate_result;
  v_now timestamptz;
begin
  rates := weir_private.merged_rate_limits(rates);
  for i in 1 .. cardinality(rates) loop
    v_buckets[i] := weir_private.lock_bucket(rates[i]);
  end loop;
  v_now := weir_private.now();

  for i in 1 .. cardinality(rates) loop
    v_results[i] := weir_private.judge_hits(v_buckets[i], rates[i].max_hits, rates[i].cost, v_now);
  end loop;
  v_verdict := weir_private.combined(v_results);
  if not v_verdict.ok then
    return v_verdict;
  end if;
  for i in 1 .. cardinality(rates) loop
    v_results[i] := weir_private.spend_from(v_buckets[i], rates[i], v_now);
  end loop;
  return weir_private.combined(v_results);
end
$$;

create function weir_private.parse_rate_limit(item jsonb) returns weir_private.rate_limit
language sql set intervalstyle = 'postgres' as $$
  select weir_private.valid_rate_limit(
    i ->> 'key', (i ->> 'max_hits')::bigint, (i ->> 'per')::interval, (i ->> 'cost')::bigint)
  from weir_private.valid_item(item, '{key,max_hits,per,cost}') i
$$;

create function weir_private.parse_rate_limits(limits jsonb) returns weir_private.rate_limit[]
language plpgsql as $$
declare
  v_count integer := jsonb_array_length(weir_private.valid_batch('limits', limits));
  v_rates weir_private.rate_limit[];
  v_place integer;
  v_detail text;
begin
  if v_count = 0 then
    perform weir_private.bad_argument('invalid_batch', 'limits must not be empty');
  end if;
  for place in 1 .. v_count loop
    v_place := place;
    v_rates[place] := weir_private.parse_rate_limit(limits -> (place - 1));
  end loop;
  return v_rates;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('limit', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

create function weir.try_spend_rate_limits(limits jsonb) returns weir.rate_result
language sql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
  select weir_private.spend_all(weir_private.parse_rate_limits(limits))
$$;

comment on function weir.try_spend_rate_limits is
'Like weir.spend_rate_limits, but returns a refusal as a row with `ok` false.';

create function weir.spend_rate_limits(limits jsonb) returns weir.rate_result
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_rate(weir.try_spend_rate_limits(limits))
$$;

comment on function weir.spend_rate_limits is
'Spends from all the limits, or raises WR004 and spends from none. Each is an object with `key`,
`max_hits`, `per` and optionally `cost`. The result is that of the tightest.';

create type weir.lease_result as (
  ok boolean,
  token bigint,
  expires_at timestamptz,
  retry_at timestamptz
);

comment on type weir.lease_result is
'`token` rises for ever, so it can fence. `retry_at` is when a slot lapses if nobody renews it.';

create function weir_private.microseconds(instant timestamptz) returns bigint
language sql stable
return (extract(epoch from instant) * 1000000)::bigint;

-- How many slots are free, and if none is, when one will be.
create function weir_private.lease_room(key text, slots bigint, at timestamptz)
returns table (room bigint, retry_at timestamptz) language sql stable as $$
  select greatest(slots - count(*), 0), (array_agg(h.expires_at order by h.expires_at desc))[slots]
  from weir_private.lease_holders h
  where h.key = lease_room.key and h.expires_at > at
$$;

create function weir.try_acquire_lease(key text, ttl interval, slots integer default 1)
returns weir.lease_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_ttl interval := weir_private.valid_duration('ttl', ttl);
  v_slots bigint := weir_private.valid_number('slots', coalesce(slots, 1), 1, 10000);
  v_now timestamptz := weir_private.now();
  v_result weir.lease_result;
begin
  -- Tokens keep up with the time, so they still rise after the sweep has removed this row.
  insert into weir_private.lease_keys as k
  values (v_key, weir_private.microseconds(v_now), weir_private.add_utc(v_now, v_ttl))
  on conflict on constraint lease_keys_pkey do update
    set last_token = greatest(k.last_token + 1, excluded.last_token)
  returning k.last_token into v_result.token;
  v_now := weir_private.now();

  -- Deleting, not just ignoring, the lapsed waits for a renewal that is still in flight.
  delete from weir_private.lease_holders h where h.key = v_key and h.expires_at <= v_now;
  select room > 0, retry_at into v_result.ok, v_result.retry_at
  from weir_private.lease_room(v_key, v_slots, v_now);
  if not v_result.ok then
    return (false, null, null, v_result.retry_at)::weir.lease_result;
  end if;

  v_result.expires_at := weir_private.add_utc(v_now, v_ttl);
  insert into weir_private.lease_holders values (v_key, v_result.token, v_now, v_result.expires_at);
  return v_result;
end
$$;

comment on function weir.try_acquire_lease is
'Like weir.acquire_lease, but returns a refusal as a row with `ok` false.';

create function weir.acquire_lease(key text, ttl interval, slots integer default 1)
returns weir.lease_result
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_result weir.lease_result := weir.try_acquire_lease(key, ttl, slots);
begin
  if not v_result.ok then
    perform weir_private.fail(
      'WR005', 'lease_held',
      format('lease %s is held until %s',
             weir_private.quoted(key), weir_private.utc_text(v_result.retry_at)),
      jsonb_build_object('key', key, 'retry_at', weir_private.utc_text(v_result.retry_at)));
  end if;
  return v_result;
end
$$;

comment on function weir.acquire_lease is
'Takes one of a key''s slots for `ttl`. Raises WR005 if all are held.';

create function weir.renew_lease(key text, token bigint, ttl interval) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_token bigint := weir_private.valid_number('token', token, -9223372036854775808);
  v_ttl interval := weir_private.valid_duration('ttl', ttl);
  v_now timestamptz;
begin
  perform from weir_private.lease_holders h where h.key = v_key and h.token = v_token for update;
  v_now := weir_private.now();
  update weir_private.lease_holders h set expires_at = weir_private.add_utc(v_now, v_ttl)
  where h.key = v_key and h.token = v_token and h.expires_at > v_now;
  return found;
end
$$;

comment on function weir.renew_lease is
'Makes a lease last `ttl` from now. Returns false if it has lapsed or been released.';

create function weir.release_lease(key text, token bigint) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_token bigint := weir_private.valid_number('token', token, -9223372036854775808);
  v_was_held boolean;
begin
  delete from weir_private.lease_holders h where h.key = v_key and h.token = v_token
  returning h.expires_at > weir_private.now() into v_was_held;
  return coalesce(v_was_held, false);
end
$$;

comment on function weir.release_lease is
'Frees a slot. Returns false if the lease had lapsed or been released.';

create function weir.break_lease(key text) returns bigint
language sql security definer set search_path = pg_catalog, pg_temp as $$
  with broken as (
    delete from weir_private.lease_holders h
    where h.key = weir_private.valid_key('key', break_lease.key) collate "C"
    returning h.expires_at
  )
  select count(*) from broken where expires_at > weir_private.now()
$$;

comment on function weir.break_lease is
'Takes a key from all its holders, and returns how many there were. Each learns of it when it next
renews, so the work may overlap until then.';

create view weir.leases as
select key, token, acquired_at, expires_at
from weir_private.lease_holders
where expires_at > (select weir_private.now());

comment on view weir.leases is 'The leases that are held now.';

create type weir.breaker_result as (
  ok boolean,
  failures bigint,
  retry_at timestamptz
);

comment on type weir.breaker_result is
'`retry_at` is when an open breaker''s count returns to zero.';

create function weir.record_failure(key text, decay interval) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_decay interval := weir_private.valid_duration('decay', decay);
  v_now timestamptz := weir_private.now();
  v_failures bigint;
begin
  insert into weir_private.breakers as b
  values (v_key, 0, v_now, weir_private.add_utc(v_now, v_decay))
  on conflict on constraint breakers_pkey do update set failures = b.failures;
  v_now := weir_private.now();

  update weir_private.breakers b
  set failures = case when v_now < b.decays_at then b.failures + 1 else 1 end,
      decays_at = weir_private.add_utc(v_now, v_decay)
  where b.key = v_key
  returning b.failures into v_failures;
  return v_failures;
end
$$;

comment on function weir.record_failure is
'Counts a failure, and returns the count. It returns to zero once `decay` passes without another.';

create view weir.breakers as
select key, failures, decays_at
from weir_private.breakers
where decays_at > (select weir_private.now());

comment on view weir.breakers is 'The keys that have failures counted now.';

create function weir.check_breaker(key text, max_failures bigint) returns weir.breaker_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_max bigint := weir_private.valid_number('max_failures', max_failures, 1);
  v_result weir.breaker_result;
begin
  select b.failures < v_max, b.failures, case when b.failures >= v_max then b.decays_at end
  into v_result from weir.breakers b where b.key = v_key;
  return case when found then v_result else (true, 0, null)::weir.breaker_result end;
end
$$;

comment on function weir.check_breaker is '`ok` is false once a key has `max_failures` failures.';

create function weir.reset_breaker(key text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
begin
  delete from weir_private.breakers b where b.key = v_key and b.decays_at > weir_private.now();
  return found;
end
$$;

comment on function weir.reset_breaker is 'Forgets a key''s failures. Returns whether it had any.';

-- Each function looks at one batch of rows whose `sweep_at` has come, deletes the lapsed ones, puts
-- the rest off until they could lapse, and returns how many it saw. Deleting these lock rows is
-- safe for old snapshots: whatever such a snapshot missed has lapsed too.

create function weir_private.sweep_rate_buckets(at timestamptz) returns bigint
language sql as $$
  with due as (
    select key, per, coalesce(ends[cardinality(ends)], at) as lapses_at
    from weir_private.rate_buckets where sweep_at <= at
    order by sweep_at limit 1000 for update skip locked
  ), lapsed as (
    delete from weir_private.rate_buckets b using due
    where (b.key, b.per) = (due.key, due.per) and due.lapses_at <= at
  ), live as (
    update weir_private.rate_buckets b set sweep_at = due.lapses_at from due
    where (b.key, b.per) = (due.key, due.per) and due.lapses_at > at
  )
  select count(*) from due
$$;

create function weir_private.sweep_breakers(at timestamptz) returns bigint
language sql as $$
  with due as (
    select key, decays_at from weir_private.breakers where sweep_at <= at
    order by sweep_at limit 1000 for update skip locked
  ), lapsed as (
    delete from weir_private.breakers b using due where b.key = due.key and due.decays_at <= at
  ), live as (
    update weir_private.breakers b set sweep_at = due.decays_at from due
    where b.key = due.key and due.decays_at > at
  )
  select count(*) from due
$$;

create function weir_private.sweep_leases(at timestamptz) returns bigint
language plpgsql as $$
declare
  v_keys text[] collate "C" := array(
    select key from weir_private.lease_keys where sweep_at <= at
    order by sweep_at limit 1000 for update skip locked);
begin
  delete from weir_private.lease_holders where key = any (v_keys) and expires_at <= at;

  -- A key stays while it has holders, and until the time has passed its last token.
  update weir_private.lease_keys k
  set sweep_at = greatest(
    (select max(h.expires_at) from weir_private.lease_holders h where h.key = k.key),
    at + (k.last_token + 1 - weir_private.microseconds(at)) * interval '1 microsecond')
  where k.key = any (v_keys);
  delete from weir_private.lease_keys where key = any (v_keys) and sweep_at <= at;
  return cardinality(v_keys);
end
$$;


-- Users see the first three phases as `pending`. Only `ready` jobs are in the index that claims
-- read, so neither future jobs nor a throttled backlog stand in a worker's way.
create type weir_private.job_phase as enum (
  'scheduled', 'parked', 'ready', 'running', 'completed', 'skipped', 'buried'
);

create table weir_private.jobs (
  job_id bigint generated always as identity primary key,
  created_at timestamptz not null,
  run_at timestamptz not null,
  claimed_until timestamptz,
  finished_at timestamptz,
  phase weir_private.job_phase not null,
  priority integer not null,
  claim integer not null default 0,  -- rises with each claim, and so fences out earlier workers
  attempts integer not null default 0,
  max_attempts integer,  -- this and backoff may wait for the first claim, to take the worker's
  backoff interval,
  recovered boolean not null default false,  -- some earlier claim lapsed
  job text collate "C" not null,
  queue text collate "C" not null,
  dedupe_key text collate "C",
  limit_key text collate "C",  -- jobs that share it wait at one gate
  worker text,
  reason text,  -- why it was skipped or deferred
  errors jsonb,
  args jsonb not null
) with (autovacuum_vacuum_scale_factor = 0.02);

create index jobs_ready on weir_private.jobs (queue, job, priority desc, run_at, job_id)
where phase = 'ready';

create index jobs_scheduled on weir_private.jobs (run_at) where phase = 'scheduled';
create index jobs_running on weir_private.jobs (claimed_until) where phase = 'running';
create index jobs_done on weir_private.jobs (finished_at) where phase in ('completed', 'skipped');
create index jobs_buried on weir_private.jobs (job_id) where phase = 'buried';

create index jobs_by_limit
on weir_private.jobs (job, limit_key, queue, phase, priority desc, run_at, job_id)
where phase in ('parked', 'ready');

-- Only jobs that were never claimed are unique, so one that comes back cannot collide with a twin.
create unique index jobs_new_by_dedupe_key on weir_private.jobs (dedupe_key)
where dedupe_key is not null and phase <= 'ready' and claim = 0;

create index jobs_waiting_by_dedupe_key on weir_private.jobs (dedupe_key)
where dedupe_key is not null and phase <= 'ready';

-- Every parked job has a gate: the limit that it waits for, and when to look at that limit again.
create table weir_private.job_gates (
  job text collate "C" not null,
  limit_key text collate "C" not null,
  queue text collate "C" not null,
  waits_for jsonb not null,
  opens_at timestamptz not null,
  constraint job_gates_pkey primary key (limit_key, job, queue)
);

create index job_gates_due on weir_private.job_gates (opens_at);

create table weir_private.paused_queues (
  queue text collate "C" primary key,
  paused_at timestamptz not null
);

create view weir.jobs as
select
  j.job_id, j.job, j.args, j.queue,
  case when j.phase <= 'ready' then 'pending' else j.phase::text end as status,
  j.attempts,
  greatest(j.run_at, case when j.phase = 'parked' then (
    select g.opens_at from weir_private.job_gates as g
    where g.job = j.job and g.limit_key = j.limit_key and g.queue = j.queue
  ) end) as run_at,
  j.errors -> -1 ->> 'error' as last_error,
  j.priority, j.max_attempts, j.dedupe_key, j.limit_key, j.reason, j.worker, j.claim,
  j.claimed_until, j.created_at, j.finished_at,
  coalesce(j.errors, '[]') as errors
from weir_private.jobs as j;

comment on view weir.jobs is
'`status` is pending, running, completed, skipped or buried. `reason` says why a job was skipped or
deferred. `errors` has the last twenty. `max_attempts` is null until the first claim if it was left
to the worker.';

create type weir.enqueue_result as (
  job_id bigint,
  created boolean
);

comment on type weir.enqueue_result is
'`created` is false if the call was folded into a waiting job with the same `dedupe_key`.';

create function weir_private.valid_job(job weir_private.jobs, at timestamptz)
returns weir_private.jobs language plpgsql as $$
begin
  job.job := weir_private.valid_name('job', job.job);
  job.queue := weir_private.valid_name('queue', coalesce(job.queue, 'default'));
  job.args := weir_private.valid_document('args', coalesce(job.args, '{}'), 1048576);
  if jsonb_typeof(job.args) <> 'object' then
    perform weir_private.bad_argument('invalid_args', 'args must be a JSON object');
  end if;
  if num_nonnulls(job.run_at, job.max_attempts, job.backoff, job.dedupe_key, job.limit_key) > 0 then
    perform weir_private.valid_instant('run_at', coalesce(job.run_at, at)),
            weir_private.valid_number('max_attempts', coalesce(job.max_attempts, 1), 1),
            weir_private.valid_duration('backoff', coalesce(job.backoff, '1 second')),
            weir_private.valid_key('dedupe_key', coalesce(job.dedupe_key, '-')),
            weir_private.valid_key('limit_key', coalesce(job.limit_key, '-'));
  end if;
  job.run_at := coalesce(job.run_at, at);
  return job;
end
$$;

create function weir_private.phase_at(run_at timestamptz, at timestamptz)
returns weir_private.job_phase language sql immutable
return case when run_at <= at then 'ready' else 'scheduled' end::weir_private.job_phase;

-- Sent at commit, once per transaction. Workers also poll, so it only makes them quicker.
create function weir_private.wake_workers() returns void
language sql as $$ select pg_notify('weir_jobs', '') $$;

create function weir_private.insert_job(new weir_private.jobs, at timestamptz)
returns weir.enqueue_result language plpgsql as $$
declare
  v_id bigint;
begin
  new := weir_private.valid_job(new, at);
  loop
    if new.dedupe_key is not null then
      -- The lock keeps workers off the job until the caller's changes are there for it to see.
      select j.job_id into v_id from weir_private.jobs j
      where j.dedupe_key = new.dedupe_key and j.phase <= 'ready' limit 1 for share;
      if found then
        return (v_id, false);
      end if;
    end if;

    insert into weir_private.jobs as j (
      job, args, queue, priority, run_at, max_attempts, backoff, dedupe_key, limit_key, phase,
      created_at)
    values (
      new.job, new.args, new.queue, coalesce(new.priority, 0), new.run_at, new.max_attempts,
      new.backoff, new.dedupe_key, new.limit_key, weir_private.phase_at(new.run_at, at), at)
    on conflict (dedupe_key) where dedupe_key is not null and phase <= 'ready' and claim = 0
      do nothing
    returning j.job_id into v_id;
    if found then
      return (v_id, true);
    end if;
  end loop;
end
$$;

create function weir.enqueue_job(
  job text,
  args jsonb default '{}',
  queue text default 'default',
  priority integer default 0,
  run_at timestamptz default null,
  max_attempts integer default null,
  dedupe_key text default null,
  backoff interval default null,
  limit_key text default null
) returns weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off as $$
declare
  v_job weir_private.jobs;
begin
  select job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key
  into v_job.job, v_job.args, v_job.queue, v_job.priority, v_job.run_at, v_job.max_attempts,
       v_job.dedupe_key, v_job.backoff, v_job.limit_key;
  perform weir_private.wake_workers();
  return weir_private.insert_job(v_job, weir_private.now());
end
$$;

comment on function weir.enqueue_job is
'Adds a job, which workers see when the transaction commits. A higher `priority` runs first.
`max_attempts` and `backoff` default to what the worker has for the job, or else to 3 and 2 seconds.
`limit_key` groups jobs that the same limit would hold up; a worker fills it in if need be.';

create function weir.enqueue_jobs(jobs jsonb) returns setof weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set timezone = 'UTC' set datestyle = 'ISO, YMD'
set intervalstyle = 'postgres' as $$
declare
  v_now timestamptz := weir_private.now();
  v_item jsonb;
  v_place integer;
  v_detail text;
begin
  for v_item in select * from jsonb_array_elements(weir_private.valid_batch('jobs', jobs)) loop
    v_place := coalesce(v_place, 0) + 1;
    v_item := weir_private.valid_item(
      v_item, '{job,args,queue,priority,run_at,max_attempts,dedupe_key,backoff,limit_key}');
    return next weir_private.insert_job(
      jsonb_populate_record(null::weir_private.jobs, v_item), v_now);
  end loop;
  perform weir_private.wake_workers();
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('job', v_place, sqlstate, sqlerrm, v_detail);
end
$$;

comment on function weir.enqueue_jobs is
'Adds up to 10,000 jobs, each an object with the arguments of weir.enqueue_job. Returns a row for
each, in order.';

-- When a limit turns one job away, all its like are parked behind a gate. The gate later lets out
-- only as many as the limit has room for, so a backlog is rewritten about twice, however long it
-- waits. Gates only save work: the job's middleware still asks the limit itself.

-- How many jobs a limit would admit, and if none, when to ask again. `waits_for` is one of
--   {"rate": key, "max_hits": 5, "per": "1 minute"}
--   {"lease": key, "slots": 1}
--   {"breaker": key, "max_failures": 10}
create function weir_private.room_at_gate(
  waits_for jsonb, at timestamptz, out room bigint, out retry_at timestamptz
) language plpgsql set intervalstyle = 'postgres' as $$
begin
  if waits_for ? 'rate' then
    select r.remaining, r.retry_at into room, retry_at from weir.check_rate_limit(
      waits_for ->> 'rate', (waits_for ->> 'max_hits')::bigint, (waits_for ->> 'per')::interval) r;
  elsif waits_for ? 'lease' then
    select l.room, l.retry_at into room, retry_at from weir_private.lease_room(
      waits_for ->> 'lease', coalesce((waits_for ->> 'slots')::integer, 1), at) l;
  elsif waits_for ? 'breaker' then
    select case when b.ok then 1000 else 0 end, b.retry_at into room, retry_at
    from weir.check_breaker(waits_for ->> 'breaker', (waits_for ->> 'max_failures')::bigint) b;
  else
    perform weir_private.bad_argument(
      'invalid_waits_for', 'waits_for must name a rate, a lease or a breaker');
  end if;
  -- A lease may be released early, and an operator may reset any limit.
  retry_at := least(retry_at, at + case when waits_for ? 'lease' then interval '1 second'
                                        else interval '1 minute' end);
end
$$;

-- The caller holds the gate's row, which keeps the gate from going while jobs join it.
create function weir_private.park_jobs(gate weir_private.job_gates) returns void
language sql as $$
  update weir_private.jobs set phase = 'parked'
  where job_id = any (array(
    select j.job_id from weir_private.jobs j
    where (j.job, j.limit_key, j.queue, j.phase) = (gate.job, gate.limit_key, gate.queue, 'ready')
    for update skip locked))
$$;

create function weir_private.close_gate(
  job text, limit_key text, queue text, waits_for jsonb, at timestamptz
) returns void language plpgsql as $$
declare
  v_limit record := weir_private.room_at_gate(waits_for, at);
  v_gate weir_private.job_gates;
begin
  insert into weir_private.job_gates as g
  values (job, weir_private.valid_key('limit_key', limit_key), queue, waits_for,
          case when v_limit.room > 0 then at else v_limit.retry_at end)
  on conflict on constraint job_gates_pkey do update
    set waits_for = excluded.waits_for, opens_at = excluded.opens_at
  returning * into v_gate;
  perform weir_private.park_jobs(v_gate);
end
$$;

create function weir_private.open_gate(gate weir_private.job_gates, at timestamptz) returns void
language plpgsql as $$
declare
  v_limit record := weir_private.room_at_gate(gate.waits_for, at);
begin
  update weir_private.jobs set phase = 'ready'
  where job_id = any (array(
    select j.job_id from weir_private.jobs j
    where (j.job, j.limit_key, j.queue, j.phase) = (gate.job, gate.limit_key, gate.queue, 'parked')
    order by j.priority desc, j.run_at, j.job_id
    limit least(v_limit.room, 1000)
    for update skip locked));

  -- The pause gives the jobs just let out time to take the room that was counted for them.
  update weir_private.job_gates g
  set opens_at = case when v_limit.room > 0 then at + interval '0.1 seconds'
                      else v_limit.retry_at end
  where (g.job, g.limit_key, g.queue) = (gate.job, gate.limit_key, gate.queue)
    and exists (
      select from weir_private.jobs j
      where (j.job, j.limit_key, j.queue, j.phase) = (g.job, g.limit_key, g.queue, 'parked'));
  if not found then
    delete from weir_private.job_gates g
    where (g.job, g.limit_key, g.queue) = (gate.job, gate.limit_key, gate.queue);
  end if;
end
$$;

create function weir.unlabelled_jobs(job text, max_jobs integer default 1000)
returns table (job_id bigint, args jsonb)
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select j.job_id, j.args from weir_private.jobs j
  where j.job = weir_private.valid_name('job', unlabelled_jobs.job) and j.limit_key is null
    and j.phase = 'ready'
  limit weir_private.valid_number('max_jobs', max_jobs, 1, 10000)
$$;

comment on function weir.unlabelled_jobs is
'Due jobs of one name that have no `limit_key`, for a worker to pass to weir.label_jobs.';

create function weir.label_jobs(labels jsonb) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_count bigint;
begin
  with labelled as (
    select j.job_id, weir_private.valid_key('limit_key', l.limit_key) as limit_key,
           exists (select from weir_private.job_gates g
                   where (g.job, g.limit_key, g.queue) = (j.job, l.limit_key, j.queue)
                   for no key update skip locked) as gated
    from jsonb_to_recordset(weir_private.valid_batch('labels', labels))
      l (job_id bigint, limit_key text)
    cross join lateral (
      select j.job_id, j.job, j.queue, j.phase from weir_private.jobs j where j.job_id = l.job_id
      for update skip locked) j
    where j.phase = 'ready'
  )
  update weir_private.jobs j
  set limit_key = l.limit_key, phase = case when l.gated then 'parked' else j.phase end
  from labelled l where j.job_id = l.job_id;
  get diagnostics v_count = row_count;
  return v_count;
end
$$;

comment on function weir.label_jobs is
'Takes objects with `job_id` and `limit_key`, and returns how many due jobs it labelled. Those whose
limit is reached now wait for it without being claimed.';

create type weir_private.job_outcome as (
  job_id bigint,
  claim integer,
  outcome text,
  error text,
  reason text,
  run_at timestamptz,
  limit_key text collate "C",
  waits_for jsonb
);

-- Doubles with each attempt, give or take a quarter, up to an hour.
create function weir_private.backoff_after(attempt integer, first_step interval) returns interval
language sql
return interval '1 second' * least(
  extract(epoch from first_step)::float8 * 2 ^ least(attempt - 1, 60) * (0.75 + random() / 2),
  3600);

-- The last twenty errors. Of a long traceback, the end says the most.
create function weir_private.with_error(errors jsonb, attempt integer, error text, at timestamptz)
returns jsonb language sql stable
return case when jsonb_array_length(errors) >= 20 then errors - 0 else coalesce(errors, '[]') end
  || jsonb_build_object(
    'attempt', attempt, 'at', weir_private.utc_text(at),
    'error', right(coalesce(error, 'no error was given'), 8000));

-- What any outcome but `completed` does to a running job, which the caller has locked.
create function weir_private.end_run(
  job weir_private.jobs, result weir_private.job_outcome, at timestamptz
) returns void language plpgsql as $$
begin
  case result.outcome
    when 'skipped' then
      job.phase := 'skipped';
    when 'failed', 'buried', 'lapsed' then
      job.errors := weir_private.with_error(job.errors, job.attempts, result.error, at);
      if result.outcome = 'buried' or job.attempts >= job.max_attempts then
        job.phase := 'buried';
      elsif result.outcome = 'failed' then
        job.run_at := greatest(
          weir_private.add_utc(at, weir_private.backoff_after(job.attempts, job.backoff)),
          result.run_at);
      end if;
    when 'deferred', 'released' then
      job.attempts := job.attempts - 1;
      job.run_at := coalesce(result.run_at, job.run_at);
  end case;

  update weir_private.jobs j
  set phase = case job.phase when 'running' then weir_private.phase_at(job.run_at, at)
                             else job.phase end,
      finished_at = case when job.phase <> 'running' then at end,
      run_at = weir_private.valid_instant('run_at', job.run_at),
      attempts = job.attempts, errors = job.errors, reason = left(result.reason, 1000),
      limit_key = coalesce(result.limit_key, j.limit_key), claimed_until = null,
      recovered = j.recovered or result.outcome = 'lapsed'
  where j.job_id = job.job_id;
end
$$;

create function weir_private.parse_outcomes(outcomes jsonb) returns weir_private.job_outcome[]
language plpgsql as $$
declare
  v_outcomes weir_private.job_outcome[] := array(
    select o from jsonb_populate_recordset(
      null::weir_private.job_outcome, weir_private.valid_batch('outcomes', outcomes)) o);
begin
  perform weir_private.fail_at(
    'outcome', o.ordinality::integer, '22023',
    'it needs job_id, claim, and an outcome of completed, skipped, failed, buried, deferred or '
    'released; waits_for needs a limit_key', null)
  from unnest(v_outcomes) with ordinality o
  where num_nulls(o.job_id, o.claim, o.outcome) > 0
     or o.outcome not in ('completed', 'skipped', 'failed', 'buried', 'deferred', 'released')
     or (o.waits_for is not null and o.limit_key is null);
  return v_outcomes;
end
$$;

-- The outcomes that are rare enough to take one by one. Returns the ids of the jobs that took them.
create function weir_private.end_runs(outcomes weir_private.job_outcome[], at timestamptz)
returns bigint[] language plpgsql as $$
declare
  v_outcome weir_private.job_outcome;
  v_job weir_private.jobs;
  v_ended bigint[];
begin
  foreach v_outcome in array outcomes loop
    select * into v_job from weir_private.jobs j where j.job_id = v_outcome.job_id for update;
    if v_job.claim = v_outcome.claim and v_job.claimed_until > at then
      perform weir_private.end_run(v_job, v_outcome, at);
      v_ended := v_ended || v_job.job_id;
    end if;
  end loop;

  perform weir_private.close_gate(closing.job, closing.limit_key, closing.queue, waits_for, at)
  from (
    select distinct on (j.job, j.limit_key, j.queue) j.job, j.limit_key, j.queue, o.waits_for
    from unnest(outcomes) o join weir_private.jobs j on j.job_id = o.job_id
    where o.waits_for is not null and o.job_id = any (v_ended)
    order by j.job, j.limit_key, j.queue
  ) closing;
  return v_ended;
end
$$;

-- A job that held a lease has let it go, so those that wait for it need not wait for the next look.
create function weir_private.nudge_gates(limit_keys text[], at timestamptz) returns void
language sql as $$
  update weir_private.job_gates set opens_at = at
  where ctid = any (array(
    select g.ctid from weir_private.job_gates g
    where g.limit_key = any (limit_keys) and g.waits_for ? 'lease' for update skip locked))
$$;

create function weir.finish_jobs(outcomes jsonb) returns setof bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set jit = off as $$
declare
  v_outcomes weir_private.job_outcome[] := weir_private.parse_outcomes(outcomes);
  v_now timestamptz := weir_private.now();
  v_finished bigint[];
  v_limit_keys text[];
begin
  with completed as (
    update weir_private.jobs j
    set phase = 'completed', finished_at = v_now, claimed_until = null, reason = null
    from unnest(v_outcomes) o
    where j.job_id = o.job_id and o.outcome = 'completed'
      and j.claim = o.claim and j.claimed_until > v_now
    returning j.job_id, j.limit_key
  )
  select array_agg(job_id), array_agg(limit_key) filter (where limit_key is not null)
  into v_finished, v_limit_keys from completed;

  if v_finished is null or cardinality(v_finished) < cardinality(v_outcomes) then
    v_finished := v_finished || weir_private.end_runs(
      array(select o from unnest(v_outcomes) o where o.outcome <> 'completed' order by o.job_id),
      v_now);
  end if;
  if v_limit_keys is not null then
    perform weir_private.nudge_gates(v_limit_keys, v_now);
  end if;
  return query select unnest(v_finished);
end
$$;

comment on function weir.finish_jobs is
'Ends claims, and returns the ids of the jobs whose claim still stood. Each object has `job_id`,
`claim` and `outcome`: completed; skipped, with a `reason`; failed or buried, with an `error`; or
deferred or released, which spend no attempt. A deferral gives `run_at`, or else `limit_key` and
`waits_for`.';

create type weir.claimed_job as (
  job_id bigint,
  claim integer,
  job text,
  args jsonb,
  queue text,
  attempt integer,
  max_attempts integer,
  recovered boolean
);

comment on type weir.claimed_job is
'`claim` must be handed back to renew or finish the job. `recovered` says that an earlier claim
lapsed, so the job may have run in part.';

-- A lapsed claim has spent its attempt, so a job that kills every worker ends up buried.
create function weir_private.recover_jobs(at timestamptz) returns bigint
language plpgsql as $$
declare
  v_job weir_private.jobs;
  v_outcome weir_private.job_outcome;
  v_count bigint := 0;
begin
  for v_job in
    select * from weir_private.jobs where phase = 'running' and claimed_until <= at
    limit 1000 for update skip locked
  loop
    v_outcome.outcome := 'lapsed';
    v_outcome.error := format('the claim of worker %s lapsed', weir_private.quoted(v_job.worker));
    perform weir_private.end_run(v_job, v_outcome, at);
    v_count := v_count + 1;
  end loop;
  return v_count;
end
$$;

-- A null list means all.
create function weir_private.is_served(queue text, job text, queues text[], jobs text[])
returns boolean language sql immutable
return (queues is null or queue = any (queues)) and (jobs is null or job = any (jobs));

-- When time alone may next make a job ready.
create function weir_private.next_due(queues text[], jobs text[]) returns timestamptz
language plpgsql stable as $$
begin
  return least(
    (select min(j.run_at) from weir_private.jobs j where j.phase = 'scheduled'),
    (select min(j.claimed_until) from weir_private.jobs j where j.phase = 'running'),
    (select min(g.opens_at) from weir_private.job_gates g
     where weir_private.is_served(g.queue, g.job, queues, jobs)));
end
$$;

create function weir_private.ready_due_jobs(queues text[], jobs text[], at timestamptz) returns void
language plpgsql as $$
declare
  v_gate weir_private.job_gates;
begin
  perform weir_private.recover_jobs(at);

  update weir_private.jobs set phase = 'ready'
  where job_id = any (array(
    select j.job_id from weir_private.jobs j where j.phase = 'scheduled' and j.run_at <= at
    order by j.run_at limit 1000 for update skip locked));

  for v_gate in
    select * from weir_private.job_gates g
    where g.opens_at <= at and weir_private.is_served(g.queue, g.job, queues, jobs)
    order by g.opens_at limit 100 for update skip locked
  loop
    perform weir_private.open_gate(v_gate, at);
  end loop;
end
$$;

-- Each queue and name that has ready jobs, by hopping through the index.
create function weir_private.ready_kinds() returns table (queue text, job text)
language sql stable as $$
  with recursive hops (queue, job) as (
    values ('' collate "C", '' collate "C")
    union all
    select next.* from hops, lateral (
      select j.queue, j.job from weir_private.jobs j
      where j.phase = 'ready' and (j.queue, j.job) > (hops.queue, hops.job)
      order by j.queue, j.job limit 1) next
  )
  select * from hops where queue <> ''
$$;

-- The front of the line. Each kind is read apart, so a backlog of other kinds costs nothing.
create function weir_private.first_in_line(queues text[], jobs text[], depth bigint)
returns setof bigint language sql stable as $$
  select next.job_id
  from weir_private.ready_kinds() kind
  cross join lateral (
    select j.job_id, j.priority, j.run_at from weir_private.jobs j
    where j.phase = 'ready' and j.queue = kind.queue and j.job = kind.job
    order by j.priority desc, j.run_at, j.job_id limit depth) next
  where weir_private.is_served(kind.queue, kind.job, queues, jobs)
    and not exists (select from weir_private.paused_queues p where p.queue = kind.queue)
  order by next.priority desc, next.run_at, next.job_id limit depth
$$;

-- Locks no more than it returns, and looks further down the line while rivals hold the front.
create function weir_private.lock_next_jobs(queues text[], jobs text[], wanted bigint)
returns bigint[] language plpgsql as $$
declare
  v_depth bigint := wanted;
  v_line bigint[];
  v_locked bigint[];
begin
  loop
    v_line := array(select * from weir_private.first_in_line(queues, jobs, v_depth));
    v_locked := array(
      select free.job_id from unnest(v_line) id, lateral (
        -- As text, so that no cached plan can take the index of ready jobs for the key's.
        select j.job_id from weir_private.jobs j where j.job_id = id and j.phase::text = 'ready'
        for update skip locked) free
      limit wanted);
    exit when cardinality(v_locked) = wanted or cardinality(v_line) < v_depth;
    v_depth := v_depth * 4;
  end loop;
  return v_locked;
end
$$;

create function weir.claim_jobs(
  worker text,
  max_jobs integer default 1,
  ttl interval default '30 seconds',
  queues text[] default null,
  jobs text[] default null,
  defaults jsonb default null
) returns setof weir.claimed_job
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_worker text := weir_private.valid_key('worker', worker);
  v_count bigint := weir_private.valid_number('max_jobs', max_jobs, 1, 10000);
  v_now timestamptz := weir_private.now();
  v_until timestamptz := weir_private.add_utc(v_now, weir_private.valid_duration('ttl', ttl));
  v_ids bigint[];
begin
  if weir_private.next_due(queues, jobs) <= v_now then
    perform weir_private.ready_due_jobs(queues, jobs, v_now);
  end if;
  v_ids := weir_private.lock_next_jobs(queues collate "C", jobs, v_count);

  return query
  update weir_private.jobs j
  set phase = 'running', claim = j.claim + 1, attempts = j.attempts + 1, worker = v_worker,
      claimed_until = v_until,
      max_attempts = coalesce(j.max_attempts, (defaults -> j.job ->> 'max_attempts')::integer, 3),
      backoff = coalesce(j.backoff, (defaults -> j.job ->> 'backoff')::interval, '2 seconds')
  where j.job_id = any (v_ids)
  returning j.job_id, j.claim, j.job collate "default", j.args, j.queue collate "default",
            j.attempts, j.max_attempts, j.recovered;
end
$$;

comment on function weir.claim_jobs is
'Claims due jobs for `ttl`, from the named queues and of the named kinds; null means all. Each claim
spends an attempt. `defaults` maps a job''s name to the `max_attempts` and `backoff` that it gets if
it was enqueued without.';

create function weir.renew_jobs(claims jsonb, ttl interval default '30 seconds')
returns setof bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_until timestamptz := weir_private.add_utc(v_now, weir_private.valid_duration('ttl', ttl));
begin
  return query
  update weir_private.jobs j set claimed_until = v_until
  from jsonb_to_recordset(weir_private.valid_batch('claims', claims))
    c (job_id bigint, claim integer)
  where j.job_id = c.job_id and j.claim = c.claim and j.claimed_until > v_now
  returning j.job_id;
end
$$;

comment on function weir.renew_jobs is
'The heartbeat. Takes objects with `job_id` and `claim`, and returns the ids of the jobs that are
still the caller''s. It must stop working on the others.';

create function weir.seconds_to_next_job(queues text[] default null, jobs text[] default null)
returns double precision
language sql stable security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off as $$
  select extract(epoch from weir_private.next_due(queues, jobs) - weir_private.now())
$$;

comment on function weir.seconds_to_next_job is
'How long an idle worker may sleep before time alone could give it a job; null if it never could.
New jobs are announced on the channel weir_jobs.';

-- Locks a job, and checks that its status is one that the action applies to.
create function weir_private.require_status(job_id bigint, action text, statuses text[])
returns void language plpgsql as $$
declare
  v_id bigint := weir_private.valid_number('job_id', job_id, 1);
  v_status text;
begin
  perform from weir_private.jobs j where j.job_id = v_id for update;
  v_status := (select j.status from weir.jobs j where j.job_id = v_id);
  if v_status is null then
    perform weir_private.bad_argument('unknown_job', format('there is no job %s', v_id));
  elsif v_status <> all (statuses) then
    perform weir_private.bad_argument(
      'wrong_job_status', format('job %s is %s, so it cannot be %s', v_id, v_status, action),
      jsonb_build_object('status', v_status));
  end if;
end
$$;

create function weir.retry_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_status(job_id, 'retried', '{buried,skipped,pending}');
  update weir_private.jobs j
  set phase = 'ready', run_at = weir_private.now(), finished_at = null, reason = null,
      attempts = case when j.phase <= 'ready' then j.attempts else 0 end, claim = j.claim + 1
  where j.job_id = retry_job.job_id;
  select weir_private.wake_workers();
$$;

comment on function weir.retry_job is
'Gives a buried or skipped job all its attempts again, or makes a pending one due now.';

create function weir.cancel_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_status(job_id, 'cancelled', '{pending,buried}');
  update weir_private.jobs j
  set phase = 'skipped', reason = 'cancelled', finished_at = weir_private.now()
  where j.job_id = cancel_job.job_id;
$$;

comment on function weir.cancel_job is 'Ends a pending or buried job as skipped.';

create function weir.delete_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_status(job_id, 'deleted', '{pending,completed,skipped,buried}');
  delete from weir_private.jobs j where j.job_id = delete_job.job_id;
$$;

comment on function weir.delete_job is 'Deletes a job that is not running.';

create function weir.pause_queue(queue text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  insert into weir_private.paused_queues
  values (weir_private.valid_name('queue', queue), weir_private.now())
  on conflict do nothing;
  return found;
end
$$;

comment on function weir.pause_queue is
'Stops claims from a queue; running jobs finish. Returns false if it was paused already.';

create function weir.resume_queue(queue text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_queue text collate "C" := weir_private.valid_name('queue', queue);
begin
  perform weir_private.wake_workers();
  delete from weir_private.paused_queues p where p.queue = v_queue;
  return found;
end
$$;

comment on function weir.resume_queue is 'Undoes weir.pause_queue. Returns whether it was paused.';

create view weir.queues as
select
  queue,
  paused.paused_at,
  count(*) filter (where j.phase <= 'ready') as pending,
  count(*) filter (where j.phase = 'parked') as throttled,
  count(*) filter (where j.phase = 'running') as running,
  count(*) filter (where j.phase = 'buried') as buried,
  min(j.run_at) filter (where j.phase in ('scheduled', 'ready')) as next_run_at
from weir_private.jobs as j
full join weir_private.paused_queues as paused using (queue)
group by queue, paused.paused_at;

comment on view weir.queues is
'Counts by queue. `throttled` is the part of `pending` that waits for a limit.';

create function weir_private.old_jobs(at timestamptz) returns setof weir_private.jobs
language sql stable as $$
  select * from weir_private.jobs
  where phase in ('completed', 'skipped') and finished_at <= (
    select weir_private.add_utc(at, -keep_finished_jobs) from weir_private.settings)
$$;

-- Deleting the same jobs as another sweeper only waits for it; nothing else locks them for long.
create function weir_private.sweep_jobs(at timestamptz) returns bigint
language sql as $$
  with removed as (
    delete from weir_private.jobs
    where job_id = any (array(select job_id from weir_private.old_jobs(at) limit 1000))
      and phase in ('completed', 'skipped')
    returning job_id
  )
  select count(*) + weir_private.recover_jobs(at) from removed
$$;


-- A definition, compiled. Names are resolved and quoted, and a column marked "SQL" holds an
-- expression over the subject's row `t`. States and transitions are here only while attached.

create table weir_private.lifecycles (
  lifecycle text collate "C" constraint lifecycles_pkey primary key,
  number integer generated always as identity,  -- names its generated functions and triggers
  revision integer not null,
  definition jsonb not null,
  attached boolean not null,
  first_attached_at timestamptz not null,
  defined_at timestamptz not null,
  search_path text not null,  -- for the user's functions that run with the installer's rights
  table_schema text not null,
  table_name text not null,
  table_sql text not null,
  key_column text not null,
  key_kind text not null,    -- integer, uuid or text
  key_cast text not null,    -- turns a subject into a key
  key_equals text not null,  -- the key type's own operator
  state_column text not null,
  state_type text not null,
  initial text not null,
  is_deleted text,  -- SQL
  entered_at text,  -- SQL
  logs_direct_writes boolean not null,
  enqueues_on_failure text[]
);

create type weir_private.quota as (
  lifecycle text collate "C",
  state text collate "C",
  name text,
  counter bigint,  -- a hash of what is counted; it picks the accessors and seeds the lock keys
  scope text[],
  max bigint,
  max_sql text,
  holds_plain_writes boolean
);

create table weir_private.states (
  lifecycle text collate "C" not null references weir_private.lifecycles,
  state text collate "C" not null,
  revision integer not null,
  terminal boolean not null,
  insertable boolean not null,
  min_dwell interval,
  sealed_after interval,
  ttl interval,
  expires_at text,  -- SQL, for a ttl from a column or function; ($2).at is the entry time
  grace interval not null,
  warn_before interval[],
  expires_via text,
  enqueues_on_warning text[],
  stamps text[],
  on_enter text,
  on_exit text,
  quotas weir_private.quota[],  -- in lock order
  primary key (lifecycle, state)
);

create type weir_private.transition_rate as (
  scope text,
  max_hits bigint,
  per interval
);

-- The usual call reads this row alone. The flags keep it from paying for rules that are not used.
create table weir_private.transitions (
  lifecycle text collate "C" not null references weir_private.lifecycles,
  transition text collate "C" not null,
  revision integer not null,
  has_checks boolean not null,   -- actor, reason, time and count rules, or guards
  has_effects boolean not null,  -- stamps, snapshots, hooks, a ttl to start, or jobs
  has_hooks boolean not null,
  from_states text[] collate "C" not null,
  to_state text collate "C" not null,
  run_by text not null,
  quotas weir_private.quota[],   -- of to_state
  ignores text[] not null,
  requires_actor boolean not null,
  requires_reason boolean not null,
  irreversible boolean not null,
  not_before text,  -- SQL
  not_after text,   -- SQL
  cooldown interval,
  max_occurrences bigint,
  guards text[],
  rate_limits weir_private.transition_rate[],
  cost_amount text,  -- SQL
  cost_owner text,   -- SQL
  cost_bucket text,
  handler text,
  compensation text,
  snapshots text[],
  rollback_within interval,
  enqueues text[],
  primary key (lifecycle, transition)
);

-- Generated code is always current, but tables are read through the snapshot. A snapshot from
-- before the definition would apply old rules, and miss rows that took no lock, so it must go.
create function weir_private.reject_old_snapshot() returns void
language sql as $$
  select weir_private.fail(
    '40001', 'definition_changed', 'a lifecycle was redefined during this transaction; retry it')
$$;

create function weir_private.find_lifecycle(lifecycle text, code_revision integer default null)
returns weir_private.lifecycles language plpgsql stable as $$
declare
  v_name text collate "C" := weir_private.valid_name('lifecycle', lifecycle);
  v_lifecycle weir_private.lifecycles;
begin
  select * into v_lifecycle from weir_private.lifecycles l where l.lifecycle = v_name;
  if code_revision > coalesce(v_lifecycle.revision, 0) then
    perform weir_private.reject_old_snapshot();
  elsif not found then
    perform weir_private.bad_argument(
      'unknown_lifecycle', format('there is no lifecycle %s', weir_private.quoted(lifecycle)));
  end if;
  return v_lifecycle;
end
$$;

create function weir_private.attached_lifecycle(lifecycle text, code_revision integer default null)
returns weir_private.lifecycles language plpgsql stable as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle, code_revision);
begin
  if not v_lifecycle.attached then
    perform weir_private.bad_argument(
      'lifecycle_detached',
      format('lifecycle %s is detached; define it again', weir_private.quoted(lifecycle)));
  end if;
  return v_lifecycle;
end
$$;

-- These two return null for a name that the definition lacks.
create function weir_private.find_state(lifecycle text, state text) returns weir_private.states
language plpgsql stable as $$
begin
  return (select s from weir_private.states s
          where s.lifecycle = find_state.lifecycle and s.state = find_state.state);
end
$$;

create function weir_private.find_transition(lifecycle text, transition text)
returns weir_private.transitions language plpgsql stable as $$
begin
  return (select t from weir_private.transitions t
          where t.lifecycle = find_transition.lifecycle
            and t.transition = find_transition.transition);
end
$$;

create function weir_private.quotas_of(lifecycle text)
returns table (quota weir_private.quota, place integer) language sql stable as $$
  select s.quotas[place], place from weir_private.states s, generate_subscripts(s.quotas, 1) place
  where s.lifecycle = quotas_of.lifecycle
$$;

create function weir_private.declared_state(lifecycle text, state text, code_revision integer)
returns weir_private.states language plpgsql stable as $$
declare
  v_state weir_private.states := weir_private.find_state(lifecycle, state);
begin
  if v_state.state is null or v_state.revision < code_revision then
    perform weir_private.attached_lifecycle(lifecycle, code_revision);
    perform weir_private.bad_argument(
      'unknown_state',
      format('lifecycle %s has no state %s',
             weir_private.quoted(lifecycle), weir_private.quoted(state)));
  end if;
  return v_state;
end
$$;

create function weir_private.declared_transition(lifecycle text, transition text)
returns weir_private.transitions language plpgsql stable as $$
declare
  v_rule weir_private.transitions := weir_private.find_transition(
    (weir_private.attached_lifecycle(lifecycle)).lifecycle,
    weir_private.valid_name('transition', transition) collate "C");
begin
  if v_rule.transition is null then
    perform weir_private.bad_argument(
      'unknown_transition',
      format('lifecycle %s has no transition %s',
             weir_private.quoted(lifecycle), weir_private.quoted(transition)));
  end if;
  return v_rule;
end
$$;

-- What pgweir keeps about subjects. Whoever writes a subject's rows here holds the lock on its row
-- in the user's table.

create table weir_private.records (
  version bigint not null,
  entered_at timestamptz not null,
  first_history_id bigint not null,  -- history before this belongs to an earlier row with the key
  head_id bigint,                    -- the last move that has not been rolled back
  moved_in xid8,                     -- the transaction that the pipeline last moved it in
  frozen_until timestamptz,          -- infinity until it is lifted
  expires_at timestamptz,            -- infinity if it was removed for this stay
  warned_until timestamptz,          -- when the last warning that fired was due
  lifecycle text collate "C" not null,
  subject text collate "C" not null,
  state text collate "C" not null,
  counters jsonb not null,           -- {transition: [occurrences, time of the last]}
  frozen_reason text,
  constraint records_pkey primary key (lifecycle, subject)
) with (fillfactor = 80);

create sequence weir_private.history_ids;

create table weir_private.history (
  history_id bigint not null default nextval('weir_private.history_ids'),
  created_at timestamptz not null,
  version bigint not null,
  system boolean not null default false,
  lifecycle text collate "C" not null,
  subject text collate "C" not null,
  kind text not null,
  transition text,
  from_state text,
  to_state text,
  actor text,
  reason text,
  payload jsonb,
  charged_owner text,
  charge_entry_id bigint,
  -- The record as it was before this move, for a rollback.
  prior_head_id bigint,
  prior_entered_at timestamptz,
  prior_expires_at timestamptz,
  prior_warned_until timestamptz,
  prior_counter jsonb,
  primary key (lifecycle, subject, history_id)
);

create index history_by_age on weir_private.history (created_at);

-- The user's columns around a move. Kept apart from history, since `after` is known only once the
-- handlers have run, and since no view should show them.
create table weir_private.column_images (
  history_id bigint primary key,
  before jsonb not null,  -- stamps and snapshots
  after jsonb not null    -- snapshots
);

-- Apart from history too, so that pruning does not make an old request new.
create table weir_private.transition_requests (
  lifecycle text collate "C" not null,
  subject text collate "C" not null,
  idempotency_key text collate "C" not null,
  request jsonb not null,
  result jsonb not null,
  primary key (lifecycle, subject, idempotency_key)
);

create table weir_private.schedules (
  schedule_id bigint generated always as identity primary key,
  run_at timestamptz not null,
  due_at timestamptz,  -- of the next attempt; infinity while it waits for the subject
  attempts integer not null default 0,
  lifecycle text collate "C" not null,
  subject text collate "C" not null,
  kind text not null,  -- expiry, warning or transition
  status text not null default 'pending',
  transition text,
  actor text,
  reason text,
  last_error text
);

create index schedules_due on weir_private.schedules (due_at) where due_at < 'infinity';
create index schedules_by_subject on weir_private.schedules (lifecycle, subject);

-- One lock row for each quota and scope. Like a credit owner's, it is updated, and it stays.
create table weir_private.quota_locks (
  counter bigint not null,
  scope_hash bigint not null,
  version bigint not null,
  constraint quota_locks_pkey primary key (counter, scope_hash)
) with (fillfactor = 50);

create type weir.transition_context as (
  lifecycle text,
  transition text,
  from_state text,
  to_state text,
  actor text,
  reason text,
  payload jsonb,
  system boolean,
  at timestamptz
);

comment on type weir.transition_context is 'The second argument of guards, handlers and hooks.';

create type weir.transition_result as (
  ok boolean,
  from_state text,
  to_state text,
  version bigint,
  history_id bigint,
  replayed boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.transition_result is
'`denials` is an array of objects with `code`, `message`, figures, and `retry_at` where waiting
would help. The result''s own `retry_at` is set when waiting would lift them all. `version` is the
one that the call left.';

-- A call of the user's function, as a statement that takes the subject and the context.
create type weir_private.hook as (
  statement text,
  context weir.transition_context
);

-- One call on its way through the steps of steps.sql. Each step fills in its part.
create type weir_private.call as (
  lifecycle text collate "C",
  subject text collate "C",  -- as given, until lock_subject replaces it with the row's own key
  locks boolean,             -- false for a dry run
  operation text,            -- transition, rollback or override
  mode text,                 -- apply, try, prepare or check
  caller name,
  transition text collate "C",
  actor text,
  reason text,
  payload jsonb,
  changes jsonb,
  system boolean,
  expected_version bigint,
  idempotency_key text collate "C",
  receipt text,
  to_history_id bigint,
  to_state text collate "C",
  -- lock_subject
  revision integer,          -- of the generated code; null if it does not know the lifecycle
  state text collate "C",    -- null if the caller sees no such row
  -- decide
  at timestamptz,
  result weir.transition_result,
  writes boolean,
  update_sql text,           -- if the write sets more than the state
  hooks weir_private.hook[],
  delegates boolean,
  quotas weir_private.quota[],
  scopes jsonb[],
  has_effects boolean,
  before jsonb,
  -- write_subject and run_hooks
  written_state text collate "C",
  error text,
  error_state text
);

create function weir_private.new_call(
  lifecycle text, subject text, locks boolean, operation text default null, mode text default null,
  transition text default null, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default null,
  expected_version bigint default null, idempotency_key text default null,
  receipt text default null, to_history_id bigint default null, to_state text default null
) returns weir_private.call language sql stable
return row(
  lifecycle, subject, locks, operation, mode, current_user, transition, actor, reason, payload,
  changes, coalesce(system, false), expected_version, idempotency_key, receipt, to_history_id,
  to_state, null, null, null, null, null, null, null, null, null, null, null, null, null, null, null
)::weir_private.call;

create function weir_private.context_of(call weir_private.call) returns weir.transition_context
language sql immutable
return row(
  (call).lifecycle, (call).transition, (call).state, (call).to_state, (call).actor, (call).reason,
  (call).payload, (call).system, (call).at
)::weir.transition_context;

create function weir_private.check_options(call weir_private.call) returns void
language plpgsql as $$
begin
  perform weir_private.valid_key('actor', coalesce(call.actor, '-')),
          weir_private.valid_key('idempotency_key', coalesce(call.idempotency_key, '-')),
          weir_private.valid_document('payload', call.payload, 16384),
          weir_private.valid_document('changes', call.changes, 16384),
          case when call.reason is not null then weir_private.valid_reason(call.reason) end;
end
$$;

-- For the calls that have no refusal to report a missing subject with.
create function weir_private.require_subject(call weir_private.call) returns void
language plpgsql as $$
begin
  perform weir_private.attached_lifecycle(call.lifecycle, call.revision),
          weir_private.valid_key('subject', call.subject), weir_private.check_options(call);
  if call.state is null then
    perform weir_private.refuse('22023', weir_private.unknown_subject(call));
  end if;
end
$$;

-- Looking up what a definition names. Each of these finds nothing, and never fails, for a bad name.

-- The schemas to search and the bare name, for a name spelled as in SQL.
create function weir_private.split_name(name text, path text[], out schemas text[], out bare text)
language plpgsql stable as $$
declare
  v_parts text[];
begin
  v_parts := parse_ident(name);
  if cardinality(v_parts) <= 2 then
    bare := v_parts[cardinality(v_parts)];
    schemas := case when cardinality(v_parts) = 2 then v_parts[1:1] else path end;
  end if;
exception when invalid_parameter_value then
  return;
end
$$;

create function weir_private.find_table(name text, path text[]) returns oid
language sql stable as $$
  select c.oid
  from weir_private.split_name(name, path) s
  join pg_namespace n on n.nspname = any (s.schemas)
  join pg_class c on c.relnamespace = n.oid and c.relname = s.bare::name
  order by array_position(s.schemas, n.nspname::text)
  limit 1
$$;

-- A function that takes the table's row, or any row, and the context if asked.
create function weir_private.find_function(
  name text, path text[], relation oid, takes_context boolean
) returns table (name_sql text, type regtype) language sql stable as $$
  select format('%I.%I', n.nspname, p.proname), p.prorettype::regtype
  from weir_private.split_name(name, path) s
  join pg_namespace n on n.nspname = any (s.schemas)
  join pg_proc p on p.pronamespace = n.oid and p.proname = s.bare::name
  where p.prokind = 'f' and not p.proretset and p.pronargs = 1 + takes_context::integer
    and p.proargtypes[0] in (
      (select reltype from pg_class where oid = relation), 'record'::regtype, 'anyelement'::regtype)
    and (not takes_context or p.proargtypes[1] = 'weir.transition_context'::regtype)
  order by array_position(s.schemas, n.nspname::text)
  limit 1
$$;

-- `type` is under any domains. `equals` is the type's own operator, qualified: under a pinned
-- search_path, a bare = would compare citext as text.
create function weir_private.find_column(relation oid, column_name text)
returns table (
  name text, number smallint, type regtype, type_sql text, category "char", max_length integer,
  collation_sql text, equals text, is_nullable boolean, is_writable boolean
) language sql stable as $$
  with recursive types (oid, typmod) as (
    select a.atttypid, a.atttypmod from pg_attribute a
    where a.attrelid = relation and a.attname = column_name
    union all
    select t.typbasetype, t.typtypmod from types join pg_type t using (oid) where t.typtype = 'd'
  )
  select a.attname::text, a.attnum, t.oid::regtype,
         format('%s.%I', t.typnamespace::regnamespace, t.typname),
         t.typcategory, case when t.typcategory = 'S' then nullif(types.typmod, -1) - 4 end,
         (select format('%s.%I', c.collnamespace::regnamespace, c.collname) from pg_collation c
          where c.oid = a.attcollation),
         format('operator(%s.=)', coalesce(
           (select o.oprnamespace from pg_operator o
            join pg_amop m on m.amopopr = o.oid
            join pg_opclass c on c.opcfamily = m.amopfamily and c.opcdefault and c.opcintype = t.oid
            where o.oprname = '=' and o.oprleft = t.oid and o.oprright = t.oid limit 1
           )::regnamespace, 'pg_catalog'::regnamespace)),
         not a.attnotnull, a.attgenerated = '' and a.attidentity <> 'a'
  from pg_attribute a, types join pg_type t using (oid)
  where a.attrelid = relation and a.attname = column_name and a.attnum > 0 and not a.attisdropped
    and t.typtype <> 'd'
$$;

create function weir_private.is_hashable(type_sql text) returns boolean
language plpgsql as $$
begin
  execute format('select hash_record_extended(row(null::%s), 0)', type_sql);
  return true;
exception when undefined_function then
  return false;
end
$$;

-- A document's parts, or nothing where it has the wrong shape, so that checks can go on past it.
create function weir_private.members(object jsonb) returns table (key text, value jsonb)
language sql immutable as $$
  select * from jsonb_each(case when jsonb_typeof(object) = 'object' then object end)
$$;

create function weir_private.items(list jsonb) returns table (index bigint, value jsonb)
language sql immutable as $$
  select place - 1, item
  from jsonb_array_elements(case when jsonb_typeof(list) = 'array' then list end)
    with ordinality i (item, place)
$$;

-- Null if there are none.
create function weir_private.texts(list jsonb) returns text[]
language sql immutable as $$
  select array_agg(i.value #>> '{}' order by i.index) from weir_private.items(list) i
$$;

-- The states that a transition starts from. "*" is every state but the target and terminal ones.
create function weir_private.from_states(definition jsonb, transition jsonb) returns text[]
language sql immutable as $$
  select case
    when transition -> 'from' = '"*"' then array(
      select s.key from weir_private.members(definition -> 'states') s
      where s.key <> transition ->> 'to' and s.value -> 'terminal' is distinct from 'true')
    else array(select distinct unnest(weir_private.texts(transition -> 'from')))
  end
$$;

-- SQL text about the user's table, which is always called `t`. Some of it runs under the caller's
-- search_path, so every operator, type and function in it is qualified.

create function weir_private.key_is(lifecycle weir_private.lifecycles, subject_sql text)
returns text language sql stable
return format('t.%I %s (%s)%s',
              (lifecycle).key_column, (lifecycle).key_equals, subject_sql, (lifecycle).key_cast);

-- The subject if it can be cast to the key's type, and else null, which matches no row.
create function weir_private.castable(lifecycle weir_private.lifecycles, subject_sql text)
returns text language sql stable
return case (lifecycle).key_kind
  when 'integer' then format($$case
      when %1$s operator(pg_catalog.!~) '^[+-]?[0-9]+$' then null
      when pg_catalog.length(%1$s) operator(pg_catalog.<) 19 then %1$s
      when pg_catalog.length(%1$s) operator(pg_catalog.>) 250 then null
      when pg_catalog.numrange(-9223372036854775808, 9223372036854775808)
        operator(pg_catalog.@>) %1$s::numeric then %1$s
    end$$, subject_sql)
  when 'uuid' then format($$case
      when pg_catalog.length(%1$s) operator(pg_catalog.=) 32
        and %1$s operator(pg_catalog.~) '^[0-9a-fA-F]+$' then %1$s
    end$$, format($$pg_catalog.translate(%s, '{-}', '')$$, subject_sql))
  else subject_sql
end;

-- A null in the state column counts as the initial state.
create function weir_private.state_sql(lifecycle weir_private.lifecycles, row_sql text default 't')
returns text language sql stable
return format('coalesce(%s.%I::pg_catalog.text, %L)',
              row_sql, (lifecycle).state_column, (lifecycle).initial);

-- The row is in this state, in a form that can use an index.
create function weir_private.state_is(lifecycle weir_private.lifecycles, state text) returns text
language sql stable as $$
  select format(
    case when state = lifecycle.initial and not a.attnotnull then
      '(t.%1$I = %2$L or t.%1$I is null)'
    else 't.%I = %L' end,
    lifecycle.state_column, state)
  from pg_attribute a
  where a.attrelid = to_regclass(lifecycle.table_sql) and a.attname = lifecycle.state_column
$$;

-- The row counts towards this state's quotas.
create function weir_private.is_counted(lifecycle weir_private.lifecycles, state text) returns text
language sql stable
return weir_private.state_is(lifecycle, state)
  || coalesce(' and not (' || (lifecycle).is_deleted || ')', '');

create function weir_private.column_list(columns text[], prefix text default 't.') returns text
language sql stable as $$
  select string_agg(prefix || quote_ident(name), ', ') from unnest(columns) name
$$;

-- Runs a query that may call the user's functions, and returns its one value. It sees every row,
-- or fails, and no setting of the caller's can change the answer. $1 is the subject.
create function weir_private.ask(
  lifecycle weir_private.lifecycles, query text, subject anyelement,
  context weir.transition_context default null, restored jsonb default null
) returns jsonb language plpgsql
set search_path = pg_catalog, pg_temp set row_security = off set timezone = 'UTC'
set datestyle = 'ISO, YMD' set intervalstyle = 'iso_8601' set extra_float_digits = 3
set enable_seqscan = on set enable_bitmapscan = on set plan_cache_mode = auto as $$
declare
  v_answer jsonb;
begin
  perform set_config('search_path', lifecycle.search_path, true);
  execute query into v_answer using subject, context, restored;
  return v_answer;
end
$$;

-- The value of an expression for a subject's row, with the columns of `restored` laid over it.
create function weir_private.evaluate(
  lifecycle text, subject text, expression text,
  context weir.transition_context default null, restored jsonb default null
) returns jsonb language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_row text := format(
    'from %s t where %s', v_lifecycle.table_sql, weir_private.key_is(v_lifecycle, '$1'));
begin
  if restored is not null then
    v_row := format(
      'from pg_catalog.jsonb_populate_record((select t.*::%s %s), $3) t', v_lifecycle.table_sql,
      v_row);
  end if;
  return weir_private.ask(
    v_lifecycle, format('select pg_catalog.to_jsonb(%s) %s', expression, v_row), subject, context,
    restored);
end
$$;

-- A number or a key that a definition takes from a column or a function. Null is an error there.
create function weir_private.evaluate_required(
  what text, lifecycle text, subject text, expression text, restored jsonb default null
) returns text language plpgsql as $$
declare
  v_value text := weir_private.evaluate(lifecycle, subject, expression, null, restored) #>> '{}';
begin
  if v_value is null then
    perform weir_private.bad_argument(
      'null_limit', format('%s is null for subject %s', what, weir_private.quoted(subject)));
  end if;
  return v_value;
end
$$;

create function weir_private.evaluate_instant(
  lifecycle text, subject text, expression text, context weir.transition_context default null
) returns timestamptz language sql as $$
  select (weir_private.evaluate(lifecycle, subject, expression, context) #>> '{}')::timestamptz
  where expression is not null
$$;

create function weir_private.read_columns(lifecycle text, subject text, columns text[])
returns jsonb language sql as $$
  select case when cardinality(columns) > 0 then weir_private.evaluate(
    lifecycle, subject, format('(select c from (select %s) c)', weir_private.column_list(columns)))
  else '{}' end
$$;

-- Four functions touch the users' tables on the usual path. Each is generated with one branch for
-- each lifecycle or quota, as static SQL, so that its plans are cached. They bind to the tables
-- only when they run, so dropping a table can take nothing of ours with it.

create function weir_private.for_lifecycle(lifecycle weir_private.lifecycles, body text)
returns text language sql stable
return format($$
  if call.lifecycle operator(pg_catalog.=) %L then
    %s
    return call;
  end if;$$, (lifecycle).lifecycle, body);

create function weir_private.lock_branch(lifecycle weir_private.lifecycles) returns text
language sql stable
return weir_private.for_lifecycle(lifecycle, format(
  $$if call.locks then %1$s for no key update; else %1$s; end if;
    call.subject := coalesce(v_key, call.subject);
    call.revision := %2$s;$$,
  format('select t.%I::pg_catalog.text, %s into v_key, call.state from %s t where %s',
         (lifecycle).key_column, weir_private.state_sql(lifecycle), (lifecycle).table_sql,
         weir_private.key_is(lifecycle, weir_private.castable(lifecycle, 'call.subject'))),
  (lifecycle).revision));

-- `more` sets other columns too.
create function weir_private.update_sql(
  lifecycle weir_private.lifecycles, subject_sql text, state_sql text, more text default ''
) returns text language sql stable
return format(
  'update %s t set %I = %s::%s%s where %s returning %s',
  (lifecycle).table_sql, (lifecycle).state_column, state_sql, (lifecycle).state_type, more,
  weir_private.key_is(lifecycle, subject_sql), weir_private.state_sql(lifecycle));

create function weir_private.write_branch(lifecycle weir_private.lifecycles) returns text
language sql stable
return weir_private.for_lifecycle(
  lifecycle,
  weir_private.update_sql(lifecycle, 'call.subject', 'call.to_state')
    || ' into call.written_state;');

create function weir_private.scope_branch(
  lifecycle weir_private.lifecycles, quota weir_private.quota
) returns text language sql stable
return format($$
  if counter = %s then
    select %s into v_scope from %s t where %s;
    if found then return v_scope; else return null; end if;
  end if;$$,
  (quota).counter, weir_private.column_list((quota).scope), (lifecycle).table_sql,
  weir_private.key_is(lifecycle, 'subject'));

-- Null is a scope of its own. The test for it cannot use an index in a cached plan, so only scopes
-- that have a null are planned afresh.
create function weir_private.count_branch(
  lifecycle weir_private.lifecycles, quota weir_private.quota
) returns text language plpgsql stable as $$
declare
  v_rows text := format(
    '%s t where %s', lifecycle.table_sql, weir_private.is_counted(lifecycle, quota.state));
  v_scope record;
begin
  select string_agg(format(', scope.%I', name), '' order by place) as arguments,
         string_agg(format(' and t.%1$I %2$s scope.%1$I', name, c.equals), '') as equal,
         string_agg(format(' and (t.%1$I %2$s $%3$s or t.%1$I is null and $%3$s is null)',
                           name, c.equals, place + 1), '') as equal_or_null
  into v_scope
  from unnest(quota.scope) with ordinality s (column_name, place),
       weir_private.find_column(to_regclass(lifecycle.table_sql), column_name) c;

  return format($branch$
  if counter = %1$s then
    if num_nulls(at_most%2$s) = 0 then
      select count(*) into v_count from (select from %3$s%4$s limit at_most) counted;
    else
      execute %5$L into v_count using at_most%2$s;
    end if;
    return v_count;
  end if;$branch$,
    quota.counter, v_scope.arguments, v_rows, v_scope.equal,
    format(
      'select count(*) from (select from %s%s limit $1) counted', v_rows, v_scope.equal_or_null));
end
$$;

-- Each lifecycle's branches are kept as text, so one whose table is gone does not stop the others.
create table weir_private.accessor_branches (
  lifecycle text collate "C" primary key references weir_private.lifecycles,
  locks text not null,
  writes text not null,
  scopes text,
  counts text
);

create function weir_private.generate_accessors() returns void
language plpgsql as $generate$
declare
  v_all record;
begin
  select string_agg(locks, '' order by lifecycle) as locks,
         string_agg(writes, '' order by lifecycle) as writes,
         string_agg(scopes, '' order by lifecycle) as scopes,
         string_agg(counts, '' order by lifecycle) as counts
  into v_all from weir_private.accessor_branches;

  execute format(
    'create or replace function weir_private.lock_subject(call weir_private.call) '
    'returns weir_private.call language plpgsql '
    'set enable_seqscan = off set plan_cache_mode = force_generic_plan as %L', format($$
#variable_conflict use_variable
declare
  v_key pg_catalog.text;
begin%s
  return call;
end
$$, v_all.locks));

  execute format(
    'create or replace function weir_private.write_subject(call weir_private.call) '
    'returns weir_private.call language plpgsql as %L', format($$
#variable_conflict use_variable
begin
  if call.writes is null then
    return call;
  elsif call.update_sql is not null then
    execute call.update_sql into call.written_state using call.subject, call.to_state, call.changes;
    return call;
  end if;%s
  return call;
end
$$, v_all.writes));

  execute format(
    'create or replace function weir_private.read_scope(counter bigint, subject text) '
    'returns record language plpgsql set row_security = off as %L', format($$
#variable_conflict use_variable
declare
  v_scope record;
begin%s
  perform weir_private.reject_old_snapshot();
  return null;
end
$$, v_all.scopes));

  execute format(
    'create or replace function weir_private.count_scope('
    'counter bigint, scope record, at_most bigint) '
    'returns bigint language plpgsql set row_security = off as %L', format($$
#variable_conflict use_variable
declare
  v_count bigint;
begin%s
  perform weir_private.reject_old_snapshot();
  return v_count;
end
$$, v_all.counts));
end
$generate$;

do $$ begin perform weir_private.generate_accessors(); end $$;

-- When a stay that starts now, or started then, runs out. Null if the state has no ttl.
create function weir_private.expiry_of_stay(
  state weir_private.states, subject text, entered_at timestamptz
) returns timestamptz language plpgsql as $$
declare
  v_context weir.transition_context;
begin
  if state.expires_at is null then
    return weir_private.add_utc(entered_at, state.ttl);
  end if;
  v_context.at := entered_at;
  return weir_private.evaluate_instant(state.lifecycle, subject, state.expires_at, v_context);
end
$$;

-- Makes the subject's expiry and warnings match its record.
create function weir_private.schedule_expiry(record weir_private.records) returns void
language plpgsql as $$
begin
  delete from weir_private.schedules s
  where s.lifecycle = record.lifecycle and s.subject = record.subject and s.kind <> 'transition';

  insert into weir_private.schedules (lifecycle, subject, kind, transition, run_at, due_at)
  select record.lifecycle, record.subject, due.kind, s.expires_via, due.at, due.at
  from weir_private.states s
  cross join lateral (
    select 'expiry', weir_private.add_utc(record.expires_at, s.grace)
    union
    select 'warning', weir_private.add_utc(record.expires_at, -lead) from unnest(s.warn_before) lead
    where weir_private.add_utc(record.expires_at, -lead)
      > coalesce(record.warned_until, '-infinity')
  ) due (kind, at)
  where s.lifecycle = record.lifecycle and s.state = record.state and s.expires_via is not null
    and record.expires_at < 'infinity';
end
$$;

create function weir_private.save_record(record weir_private.records) returns void
language plpgsql as $$
begin
  insert into weir_private.records values (record.*)
  on conflict on constraint records_pkey do update set
    (version, entered_at, first_history_id, head_id, moved_in, frozen_until, expires_at,
     warned_until, state, counters, frozen_reason)
    = (record.version, record.entered_at, record.first_history_id, record.head_id, record.moved_in,
       record.frozen_until, record.expires_at, record.warned_until, record.state, record.counters,
       record.frozen_reason);
end
$$;

-- The record of a row that was there before the lifecycle, or that changed state while it was
-- detached. It is only worked out here; a null `first_history_id` marks it as not yet stored.
create function weir_private.presumed_record(
  lifecycle text, subject text, state text, stale weir_private.records
) returns weir_private.records language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_record weir_private.records;
begin
  v_record.lifecycle := lifecycle;
  v_record.subject := subject;
  v_record.state := state;
  v_record.version := coalesce(stale.version + 1, 0);
  v_record.counters := coalesce(stale.counters, '{}');
  v_record.frozen_until := stale.frozen_until;
  v_record.frozen_reason := stale.frozen_reason;
  v_record.entered_at := case when stale.version is null then v_lifecycle.first_attached_at
                              else v_lifecycle.defined_at end;
  if v_lifecycle.entered_at is not null then
    v_record.entered_at := coalesce(
      weir_private.evaluate_instant(lifecycle, subject, v_lifecycle.entered_at),
      v_record.entered_at);
  end if;
  v_record.expires_at := weir_private.expiry_of_stay(
    weir_private.find_state(lifecycle, state), subject, v_record.entered_at);
  return v_record;
end
$$;

-- `state` is what the subject's row says, which is always right.
create function weir_private.read_record(lifecycle text, subject text, state text)
returns weir_private.records language plpgsql as $$
declare
  v_record weir_private.records;
begin
  select * into v_record from weir_private.records r
  where r.lifecycle = read_record.lifecycle and r.subject = read_record.subject;
  if v_record.state = state then
    return v_record;
  end if;
  return weir_private.presumed_record(lifecycle, subject, state, v_record);
end
$$;

-- Stores a record that was only presumed.
create function weir_private.adopt(record weir_private.records) returns weir_private.records
language plpgsql as $$
declare
  v_stale_first_id bigint;
begin
  if record.first_history_id is not null then
    return record;
  end if;
  if record.version > 0 then
    select r.first_history_id into v_stale_first_id from weir_private.records r
    where r.lifecycle = record.lifecycle and r.subject = record.subject;
  end if;
  record.first_history_id := coalesce(v_stale_first_id, nextval('weir_private.history_ids'));
  perform weir_private.save_record(record);
  if record.expires_at is not null or v_stale_first_id is not null then
    perform weir_private.schedule_expiry(record);
  end if;
  return record;
end
$$;

-- The stored record of a subject that the call has locked.
create function weir_private.claim_record(call weir_private.call) returns weir_private.records
language plpgsql as $$
begin
  perform weir_private.require_subject(call);
  return weir_private.adopt(weir_private.read_record(call.lifecycle, call.subject, call.state));
end
$$;

create function weir_private.end_record(lifecycle text, subject text) returns void
language plpgsql as $$
begin
  delete from weir_private.records r
  where r.lifecycle = end_record.lifecycle and r.subject = end_record.subject;
  delete from weir_private.schedules s
  where s.lifecycle = end_record.lifecycle and s.subject = end_record.subject;
  delete from weir_private.transition_requests q
  where q.lifecycle = end_record.lifecycle and q.subject = end_record.subject;
end
$$;

-- Lets the sweep look again at schedules that were waiting for a freeze to end or a row to return.
create function weir_private.wake_schedules(lifecycle text, subject text) returns void
language sql as $$
  update weir_private.schedules s set due_at = s.run_at, status = 'pending'
  where s.lifecycle = wake_schedules.lifecycle and s.subject = wake_schedules.subject
    and s.status = 'waiting'
$$;

-- A history row for something that leaves the state as it is.
create function weir_private.log_event(
  record weir_private.records, kind text, at timestamptz, transition text default null,
  actor text default null, reason text default null, payload jsonb default null
) returns bigint language sql as $$
  insert into weir_private.history (
    lifecycle, subject, version, from_state, to_state, kind, created_at, transition, actor, reason,
    payload)
  values (record.lifecycle, record.subject, record.version, record.state, record.state, kind, at,
          transition, actor, reason, payload)
  returning history_id
$$;

-- Every job that a lifecycle enqueues gets these same four arguments.
create function weir_private.enqueue_for(
  lifecycle text, subject text, jobs text[], transition text, history_id bigint
) returns void language plpgsql as $$
begin
  perform weir.enqueue_job(job, jsonb_build_object(
    'lifecycle', lifecycle, 'subject', subject, 'transition', transition, 'history_id', history_id))
  from unnest(jobs) job;
end
$$;

-- An array with one denial, so that denials are collected with ||.
create function weir_private.denial(
  code text, message text, figures jsonb default '{}', retry_at timestamptz default null
) returns jsonb language sql stable
return jsonb_build_array(
  jsonb_build_object('code', code, 'message', message) || figures
  || jsonb_strip_nulls(jsonb_build_object('retry_at', weir_private.utc_text(retry_at))));

create function weir_private.unknown_subject(call weir_private.call) returns jsonb
language sql stable
return weir_private.denial('unknown_subject', format(
  'lifecycle %s has no subject %s',
  weir_private.quoted((call).lifecycle), weir_private.quoted((call).subject))) -> 0;

-- When waiting will have lifted all of them; null if it cannot.
create function weir_private.lifted_at(denials jsonb) returns timestamptz
language sql stable as $$
  select max((d ->> 'retry_at')::timestamptz) from jsonb_array_elements(denials) d
  having bool_and(d ? 'retry_at')
$$;

create function weir_private.denied(call weir_private.call, version bigint, denials jsonb)
returns weir_private.call language plpgsql as $$
begin
  call.result := (false, call.state, call.to_state, version, null, false, denials,
                  weir_private.lifted_at(denials))::weir.transition_result;
  return call;
end
$$;

create function weir_private.allowed(call weir_private.call, version bigint, history_id bigint)
returns weir.transition_result language sql immutable
return row(
  true, (call).state, (call).to_state, version, history_id, false, '[]', null
)::weir.transition_result;

create function weir_private.raise_denial(call weir_private.call) returns void
language sql set timezone = 'UTC' as $$
  select weir_private.fail(
    case call.operation when 'rollback' then 'WR003' else 'WR002' end,
    case call.operation when 'rollback' then 'rollback_denied' else 'transition_denied' end,
    format('cannot %s %s %s: %s',
           case call.operation when 'rollback' then 'roll back'
                               else format('apply %s to', weir_private.quoted(call.transition)) end,
           call.lifecycle, weir_private.quoted(call.subject), string_agg(d ->> 'message', '; ')),
    to_jsonb(call.result) || jsonb_build_object(
      'lifecycle', call.lifecycle, 'subject', call.subject, 'transition', call.transition))
  from jsonb_array_elements((call.result).denials) d
$$;

-- Whoever brings a row into a quota's scope updates the scope's lock row first, and counts in a
-- later statement. So each counter sees all who came before, or fails with 40001.

create type weir_private.quota_reading as (
  scope jsonb,  -- null if the row is gone
  max bigint,
  used bigint   -- counted no further than is needed to decide
);

create function weir_private.lock_quota(counter bigint, scope_hash bigint) returns void
language plpgsql as $$
begin
  update weir_private.quota_locks l set version = l.version + 1
  where l.counter = lock_quota.counter and l.scope_hash = lock_quota.scope_hash;
  if not found then
    insert into weir_private.quota_locks as l values (counter, scope_hash, 1)
    on conflict on constraint quota_locks_pkey do update set version = l.version + 1;
  end if;
end
$$;

-- Counts the subject's scope, or the one that `restored` would put it in. `is_in` says that the
-- subject is among the rows already.
create function weir_private.read_quota(
  quota weir_private.quota, subject text, locks boolean, restored jsonb, is_in boolean
) returns weir_private.quota_reading language plpgsql as $$
declare
  v_scope record := weir_private.read_scope(quota.counter, subject);
  v_reading weir_private.quota_reading;
begin
  if to_jsonb(v_scope) is null then
    return v_reading;
  elsif restored is not null then
    v_scope := jsonb_populate_record(v_scope, restored);
  end if;
  if locks then
    -- This hash follows each type's own equality, so 1.0 and 1.00 take the same lock.
    perform weir_private.lock_quota(quota.counter, hash_record_extended(v_scope, 0));
  end if;

  v_reading.scope := to_jsonb(v_scope);
  v_reading.max := quota.max;
  if quota.max is null then
    v_reading.max := greatest(0, weir_private.evaluate_required(
      format('the max of quota %s', weir_private.quoted(quota.name)), quota.lifecycle, subject,
      quota.max_sql, restored)::bigint);
  end if;
  v_reading.used := weir_private.count_scope(
    quota.counter, v_scope, least(v_reading.max, 9223372036854775806) + is_in::integer
  ) - is_in::integer;
  return v_reading;
end
$$;

create function weir_private.quota_denial(
  quota weir_private.quota, reading weir_private.quota_reading
) returns jsonb language sql stable
return weir_private.denial(
  'quota_exceeded',
  format('quota %s allows %s in state %s%s', weir_private.quoted((quota).name), (reading).max,
         weir_private.quoted((quota).state),
         ' for ' || nullif((reading).scope, '{}')::text),
  jsonb_build_object('quota', (quota).name, 'state', (quota).state, 'max', (reading).max,
                     'used', (reading).used, 'scope', (reading).scope));

-- Checks the quotas that the call would enter, and notes their scopes for require_same_scopes.
create function weir_private.quota_denials(
  call weir_private.call, quotas weir_private.quota[], restored jsonb,
  out denials jsonb, out scopes jsonb[]
) language plpgsql as $$
declare
  v_reading weir_private.quota_reading;
begin
  denials := '[]';
  for i in 1 .. cardinality(quotas) loop
    v_reading := weir_private.read_quota(quotas[i], call.subject, call.locks, restored, false);
    scopes[i] := v_reading.scope;
    if v_reading.used >= v_reading.max then
      denials := denials || weir_private.quota_denial(quotas[i], v_reading);
    end if;
  end loop;
end
$$;

create function weir_private.reject_scope_change(quota weir_private.quota) returns void
language sql as $$
  select weir_private.fail(
    'WR105', 'quota_scope_changed',
    format('the move into state %s also changed the scope of quota %s; change it separately',
           weir_private.quoted(quota.state), weir_private.quoted(quota.name)),
    jsonb_build_object('quota', quota.name, 'columns', quota.scope))
$$;

-- After the write and the hooks: the row must be in the scopes that were counted for it.
create function weir_private.require_same_scopes(call weir_private.call) returns void
language plpgsql as $$
begin
  for i in 1 .. cardinality(call.quotas) loop
    if to_jsonb(weir_private.read_scope(call.quotas[i].counter, call.subject))
      <> call.scopes[i] then
      perform weir_private.reject_scope_change(call.quotas[i]);
    end if;
  end loop;
end
$$;

-- One subject to stand for each scope, in lock order: the one with the lowest limit.
create function weir_private.one_per_scope(
  lifecycle weir_private.lifecycles, quota weir_private.quota, subjects text[]
) returns setof text language sql as $$
  select jsonb_array_elements_text(weir_private.ask(lifecycle, format(
    'select pg_catalog.to_jsonb(array(select distinct on (%1$s) t.%2$I::pg_catalog.text '
    'from pg_catalog.unnest($1) s (subject) join %3$s t on %4$s order by %1$s%5$s))',
    concat_ws(', ',
              format('pg_catalog.hash_record_extended(row(%s), 0)',
                     weir_private.column_list(quota.scope)),
              weir_private.column_list(quota.scope)),
    lifecycle.key_column, lifecycle.table_sql, weir_private.key_is(lifecycle, 's.subject'),
    ', ' || quota.max_sql || ' nulls first'), subjects))
$$;

-- Whether this write comes from a hook or trigger of the subject's own move into the state. That
-- only picks between two errors, so a look at the call stack is enough, and costs no other call.
create function weir_private.is_entering(quota weir_private.quota, subject text) returns boolean
language plpgsql as $$
declare
  v_stack text;
begin
  get diagnostics v_stack = pg_context;
  return v_stack ~ '(write_subject|run_hooks)[(]' and exists (
    select from weir_private.records r
    join weir_private.history h
      on (h.lifecycle, h.subject, h.version) = (r.lifecycle, r.subject, r.version)
    where r.lifecycle = quota.lifecycle and r.subject = is_entering.subject
      and r.moved_in = pg_current_xact_id() and h.history_id >= r.first_history_id
      and h.from_state <> quota.state);
end
$$;

-- Holds a plain write to a quota. It has already brought these subjects into their scopes.
create function weir_private.enforce_quota(
  lifecycle text, code_revision integer, state text, place integer, subjects text[]
) returns void language plpgsql as $$
declare
  v_quota weir_private.quota;
  v_subject text;
  v_reading weir_private.quota_reading;
begin
  if cardinality(subjects) = 0 then
    return;
  end if;
  v_quota := (weir_private.declared_state(lifecycle, state, code_revision)).quotas[place];
  if cardinality(subjects) > 1 then
    subjects := array(
      select weir_private.one_per_scope(weir_private.find_lifecycle(lifecycle), v_quota, subjects));
  end if;

  foreach v_subject in array subjects loop
    v_reading := weir_private.read_quota(v_quota, v_subject, true, null, is_in => true);
    if v_reading.used >= v_reading.max then
      perform weir_private.reject_scope_change(v_quota)
      where weir_private.is_entering(v_quota, v_subject);
      perform weir_private.refuse('WR104', weir_private.quota_denial(v_quota, v_reading) -> 0);
    end if;
  end loop;
end
$$;

-- What the triggers on a user's table do with an INSERT, UPDATE or TRUNCATE.

create function weir_private.reject_write(lifecycle text, subject text, message text) returns void
language sql as $$
  select weir_private.fail(
    'WR103', 'direct_state_write',
    format('%s %s: %s', lifecycle, weir_private.quoted(subject), message),
    jsonb_build_object('lifecycle', lifecycle, 'subject', subject))
$$;

-- The pipeline moves the record first and the row second. Nobody else can write a record, so
-- finding it ahead of the row is proof that the write is the pipeline's.
create function weir_private.was_moved(lifecycle text, subject text, state text) returns boolean
language plpgsql as $$
begin
  perform from weir_private.records r
  where r.lifecycle = was_moved.lifecycle and r.subject = was_moved.subject
    and r.state = was_moved.state and r.moved_in = pg_current_xact_id();
  return found;
end
$$;

create function weir_private.on_insert(
  lifecycle text, code_revision integer, subject text, state text
) returns void language plpgsql as $$
declare
  v_state weir_private.states := weir_private.declared_state(lifecycle, state, code_revision);
  v_record weir_private.records;
begin
  subject := weir_private.valid_key('subject', subject);
  if not v_state.insertable then
    perform weir_private.reject_write(lifecycle, subject, format(
      'a row cannot be inserted in state %s; get there by a transition',
      weir_private.quoted(state)));
  end if;

  select * into v_record from weir_private.records r
  where r.lifecycle = on_insert.lifecycle and r.subject = on_insert.subject;
  if v_record.moved_in = pg_current_xact_id() then
    return;  -- the statement that inserted it has already moved it on
  elsif found then
    perform weir_private.end_record(lifecycle, subject);  -- left by a row that went unseen
  end if;

  v_record := null;
  v_record.lifecycle := lifecycle;
  v_record.subject := subject;
  v_record.state := state;
  v_record.version := 0;
  v_record.counters := '{}';
  v_record.entered_at := weir_private.now();
  v_record.expires_at := weir_private.expiry_of_stay(v_state, subject, v_record.entered_at);

  insert into weir_private.history (lifecycle, subject, kind, to_state, version, created_at)
  values (lifecycle, subject, 'creation', state, 0, v_record.entered_at)
  returning history_id, history_id into v_record.first_history_id, v_record.head_id;
  insert into weir_private.records values (v_record.*);
  if v_record.expires_at is not null then
    perform weir_private.schedule_expiry(v_record);
  end if;
end
$$;

-- A change of state that is not the pipeline's.
create function weir_private.on_direct_write(
  lifecycle text, code_revision integer, subject text, old_state text, new_state text
) returns void language plpgsql as $$
declare
  v_call weir_private.call :=
    weir_private.new_call(lifecycle, subject, true, to_state => new_state);
  v_record weir_private.records;
begin
  if not (weir_private.attached_lifecycle(lifecycle, code_revision)).logs_direct_writes then
    perform weir_private.reject_write(lifecycle, subject, format(
      'the state cannot be set from %s to %s directly; use weir.apply_transition',
      weir_private.quoted(old_state), weir_private.quoted(new_state)));
  end if;
  perform weir_private.declared_state(lifecycle, new_state, code_revision);

  v_call.state := old_state;
  v_call.at := weir_private.now();
  v_record := weir_private.read_record(lifecycle, subject, old_state);
  perform weir_private.start_stay(weir_private.record_move(v_call, v_record, 'direct_write'));
end
$$;

-- Also for one partition, so it ends only the records whose rows are gone.
create function weir_private.on_truncate(lifecycle text) returns void
language plpgsql set row_security = off as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_table text;
begin
  foreach v_table in array array['records', 'schedules', 'transition_requests'] loop
    execute format(
      'delete from weir_private.%I r where r.lifecycle = $1 '
      'and not exists (select from %s t where t.%I::text collate "C" = r.subject)',
      v_table, v_lifecycle.table_sql, v_lifecycle.key_column)
    using lifecycle;
  end loop;
end
$$;

-- The rules that only look. Each function returns its denials, in the documented order.
-- A time limit is reached when now >= it; not_after alone still allows the instant itself.

create function weir_private.wrong_start(call weir_private.call, rule weir_private.transitions)
returns jsonb language plpgsql as $$
declare
  v_figures jsonb := jsonb_build_object('state', call.state);
begin
  perform weir_private.attached_lifecycle(call.lifecycle, call.revision);
  if rule.transition is null then
    return weir_private.denial('unknown_transition', format(
      'there is no transition %s',
      weir_private.quoted(weir_private.valid_name('transition', call.transition))), v_figures);
  elsif (weir_private.find_state(call.lifecycle, call.state)).terminal then
    return weir_private.denial(
      'terminal_state', format('it is %s, which is final', weir_private.quoted(call.state)),
      v_figures);
  end if;
  return weir_private.denial(
    'not_from_current_state',
    format('it is %s, and %s does not start from there',
           weir_private.quoted(call.state), weir_private.quoted(call.transition)),
    v_figures || jsonb_build_object('from', rule.from_states));
end
$$;

-- What stands in the way of any move, forwards or back.
create function weir_private.standing_denials(
  call weir_private.call, record weir_private.records, ignores text[]
) returns jsonb language plpgsql as $$
declare
  v_sealed_at timestamptz := weir_private.add_utc(
    record.entered_at, (weir_private.find_state(call.lifecycle, call.state)).sealed_after);
  v_denials jsonb := '[]'::jsonb;
begin
  if call.expected_version <> record.version then
    v_denials := v_denials || weir_private.denial(
      'stale_version', format('it is at version %s, not %s', record.version, call.expected_version),
      jsonb_build_object('version', record.version, 'expected_version', call.expected_version));
  end if;
  if call.at < record.frozen_until and 'freeze' <> all (ignores) then
    v_denials := v_denials || weir_private.denial(
      'frozen',
      concat('it is frozen', ' until ' || weir_private.utc_text(record.frozen_until)),
      jsonb_build_object('reason', record.frozen_reason), record.frozen_until);
  end if;
  if call.at >= v_sealed_at and 'seal' <> all (ignores) then
    v_denials := v_denials || weir_private.denial(
      'sealed', format('it has been sealed since %s', weir_private.utc_text(v_sealed_at)),
      jsonb_build_object('sealed_at', weir_private.utc_text(v_sealed_at)));
  end if;
  return v_denials;
end
$$;

create function weir_private.may_run(run_by text, system boolean) returns boolean
language sql immutable
return run_by <> case when system then 'user' else 'system' end;

create function weir_private.actor_denials(call weir_private.call, rule weir_private.transitions)
returns jsonb language plpgsql as $$
declare
  v_name text := weir_private.quoted(rule.transition);
  v_denials jsonb := '[]'::jsonb;
begin
  if not weir_private.may_run(rule.run_by, call.system) then
    v_denials := case
      when call.system then
        weir_private.denial('system_not_allowed', v_name || ' is for users only')
      else weir_private.denial('system_only', v_name || ' is for the system only')
    end;
  end if;
  if rule.requires_actor and call.actor is null and not call.system then
    v_denials := v_denials || weir_private.denial('actor_required', v_name || ' needs an actor');
  end if;
  if rule.requires_reason and coalesce(call.reason, '') !~ '[^[:space:]]' and not call.system
     and call.operation = 'transition' then
    v_denials := v_denials || weir_private.denial('reason_required', v_name || ' needs a reason');
  end if;
  return v_denials;
end
$$;

create function weir_private.wait_denial(code text, what text, at timestamptz, until timestamptz)
returns jsonb language sql stable
return case
  when at < until then
    weir_private.denial(code, concat(what, ' until ' || weir_private.utc_text(until)), '{}', until)
  else '[]'
end;

create function weir_private.time_denials(
  call weir_private.call, rule weir_private.transitions, record weir_private.records
) returns jsonb language plpgsql as $$
declare
  v_counter jsonb := record.counters -> rule.transition;
  v_occurrences bigint := coalesce((v_counter -> 0)::bigint, 0);
  v_opens_at timestamptz;
  v_deadline timestamptz;
  v_denials jsonb;
begin
  if coalesce(rule.not_before, rule.not_after) is not null then
    v_opens_at := weir_private.evaluate_instant(call.lifecycle, call.subject, rule.not_before);
    v_deadline := weir_private.evaluate_instant(call.lifecycle, call.subject, rule.not_after);
  end if;
  v_denials := weir_private.wait_denial(
    'not_yet_available', 'it is not available', call.at, v_opens_at);
  if call.at > v_deadline then
    v_denials := v_denials || weir_private.denial(
      'deadline_passed', format('the deadline was %s', weir_private.utc_text(v_deadline)),
      jsonb_build_object('deadline', weir_private.utc_text(v_deadline)));
  end if;

  if not call.system and 'min_dwell' <> all (rule.ignores) then
    v_denials := v_denials || weir_private.wait_denial(
      'min_dwell_not_reached', format('it must stay %s', weir_private.quoted(call.state)), call.at,
      weir_private.add_utc(
        record.entered_at, (weir_private.find_state(call.lifecycle, call.state)).min_dwell));
  end if;
  if not call.system then
    v_denials := v_denials || weir_private.wait_denial(
      'cooldown_active', 'it is cooling down', call.at,
      weir_private.add_utc((v_counter ->> 1)::timestamptz, rule.cooldown));
  end if;

  if v_occurrences >= rule.max_occurrences then
    v_denials := v_denials || weir_private.denial(
      'max_occurrences_reached', format('it may happen only %s time(s)', rule.max_occurrences),
      jsonb_build_object('occurrences', v_occurrences, 'max_occurrences', rule.max_occurrences));
  end if;
  return v_denials;
end
$$;

create function weir_private.rule_denials(
  call weir_private.call, rule weir_private.transitions, record weir_private.records
) returns jsonb language sql
return weir_private.standing_denials(call, record, (rule).ignores)
  || weir_private.actor_denials(call, rule) || weir_private.time_denials(call, rule, record);

-- A guard is stored as an expression that gives its name, and a `code` that is null to allow.
create function weir_private.guard_denials(
  call weir_private.call, guards text[], context weir.transition_context,
  restored jsonb default null
) returns jsonb language plpgsql as $$
declare
  v_guard text;
  v_verdict jsonb;
  v_denials jsonb := '[]'::jsonb;
begin
  foreach v_guard in array coalesce(guards, '{}') loop
    v_verdict := weir_private.evaluate(call.lifecycle, call.subject, v_guard, context, restored);
    if v_verdict ->> 'code' is not null then
      v_denials := v_denials || weir_private.denial(
        v_verdict ->> 'code', format('guard %s refused', v_verdict ->> 'guard'), v_verdict);
    end if;
  end loop;
  return v_denials;
end
$$;

-- Rate limits on transitions. A hit that is spent inside the call goes with the caller's ROLLBACK,
-- so it can instead be spent on another connection, which hands over a signed receipt.

create table weir_private.receipt_secret (secret bytea not null);

insert into weir_private.receipt_secret (secret)
values (uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()));

-- A call with no actor counts per subject. Empty parts keep the kinds of key apart.
create function weir_private.rate_key(
  lifecycle text, transition text, scope text, actor text, subject text
) returns text language sql stable as $$
  select s.rate_key_prefix || (
    select string_agg(':' || replace(replace(coalesce(part, ''), '%', '%25'), ':', '%3A'), '')
    from unnest(array[
      lifecycle, transition, scope, case when scope <> 'subject' then actor end,
      case when scope <> 'actor' or actor is null then subject end]) part)
  from weir_private.settings s
$$;

create function weir_private.rates_of(rule weir_private.transitions, actor text, subject text)
returns weir_private.rate_limit[] language plpgsql as $$
begin
  return array(
    select (weir_private.valid_key('the rate limit key', key), r.max_hits, r.per, 1
           )::weir_private.rate_limit
    from unnest(rule.rate_limits) r,
         weir_private.rate_key(rule.lifecycle, rule.transition, r.scope, actor, subject) key);
end
$$;

create function weir_private.sign_receipt(
  lifecycle text, subject text, transition text, actor text, version bigint, lapses bigint
) returns text language sql stable as $$
  select lapses || '.' || encode(sha256(secret || sha256(secret || convert_to(
    jsonb_build_array(lifecycle, subject, transition, actor, version, lapses)::text, 'UTF8'))),
    'hex')
  from weir_private.receipt_secret
$$;

create function weir_private.new_receipt(
  lifecycle text, subject text, transition text, actor text, version bigint
) returns text language sql
return weir_private.sign_receipt(
  lifecycle, subject, transition, actor, version,
  weir_private.microseconds(weir_private.now() + interval '1 minute'));

create function weir_private.require_receipt(call weir_private.call, version bigint) returns void
language plpgsql as $$
declare
  v_lapses bigint := substring(call.receipt from '^([0-9]{1,18})[.]')::bigint;
begin
  if call.receipt is distinct from weir_private.sign_receipt(
    call.lifecycle, call.subject, call.transition, call.actor, version, v_lapses
  ) then
    perform weir_private.bad_argument(
      'invalid_receipt', 'the receipt is not for this subject, transition, actor and version');
  elsif weir_private.microseconds(call.at) >= v_lapses then
    perform weir_private.bad_argument('invalid_receipt', 'the receipt has lapsed');
  end if;
end
$$;

-- Spends only for a real call that nothing else has denied.
create function weir_private.rate_denials(
  call weir_private.call, rule weir_private.transitions, version bigint, all_else_passed boolean
) returns jsonb language plpgsql as $$
declare
  v_spends boolean := all_else_passed and call.mode in ('apply', 'try');
  v_rates weir_private.rate_limit[];
  v_result weir.rate_result;
begin
  if call.receipt <> 'required' then
    perform weir_private.require_receipt(call, version) where all_else_passed;
    return '[]'::jsonb;
  elsif v_spends and call.receipt = 'required' then
    -- Without a look at the buckets: a retried call's own hit may be what fills them.
    return weir_private.denial(
      'receipt_required', 'spend its hits with weir.spend_transition_hits',
      jsonb_build_object('subject', call.subject));
  end if;

  v_rates := weir_private.rates_of(rule, call.actor, call.subject);
  v_result := case when v_spends then weir_private.spend_all(v_rates)
                   else weir_private.peek_rate_limits(v_rates, call.at) end;
  return case when v_result.ok then '[]'::jsonb
              else jsonb_build_array(weir_private.rate_denial(v_result)) end;
end
$$;

create type weir.hits_result as (
  ok boolean,
  receipt text,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.hits_result is '`receipt` is for weir.apply_transition, and lasts a minute.';

-- The key as the row spells it. The row itself may not be committed yet.
create function weir_private.canonical_subject(lifecycle weir_private.lifecycles, subject text)
returns text language sql as $$
  select coalesce(weir_private.ask(lifecycle, case lifecycle.key_kind
    when 'text' then format('select pg_catalog.to_jsonb(t.%I::pg_catalog.text) from %s t where %s',
                            lifecycle.key_column, lifecycle.table_sql,
                            weir_private.key_is(lifecycle, '$1'))
    else format('select pg_catalog.to_jsonb((%s)%s)',
                weir_private.castable(lifecycle, '$1'), lifecycle.key_cast)
  end, subject) #>> '{}', subject)
$$;

create function weir.try_spend_transition_hits(
  lifecycle text, subject text, transition text, actor text, version bigint
) returns weir.hits_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_rule weir_private.transitions := weir_private.declared_transition(lifecycle, transition);
  v_subject text := weir_private.canonical_subject(
    weir_private.find_lifecycle(lifecycle), weir_private.valid_key('subject', subject));
  v_spent weir.rate_result;
begin
  perform weir_private.valid_number('version', version, 0),
          weir_private.valid_key('actor', coalesce(actor, '-'));
  if v_rule.rate_limits is not null then
    v_spent := weir_private.spend_all(weir_private.rates_of(v_rule, actor, v_subject));
  end if;

  if not v_spent.ok then
    return (false, null, jsonb_build_array(weir_private.rate_denial(v_spent)), v_spent.retry_at
           )::weir.hits_result;
  end if;
  return (true, weir_private.new_receipt(lifecycle, v_subject, transition, actor, version), '[]',
          null)::weir.hits_result;
end
$$;

comment on function weir.try_spend_transition_hits is
'Like weir.spend_transition_hits, but returns a refusal as a row with `ok` false.';

create function weir.spend_transition_hits(
  lifecycle text, subject text, transition text, actor text, version bigint
) returns weir.hits_result
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_result weir.hits_result :=
    weir.try_spend_transition_hits(lifecycle, subject, transition, actor, version);
begin
  if not v_result.ok then
    perform weir_private.refuse('WR004', v_result.denials -> 0);
  end if;
  return v_result;
end
$$;

comment on function weir.spend_transition_hits is
'Counts a transition''s rate limit hits and returns a receipt, or raises WR004. Call it on a second
connection, with the `version` that weir.prepare_transition gave, and commit.';

-- A transition's charge. The account is locked when it is checked and stays locked until the entry
-- is written, so the check is the decision.
create type weir_private.charge as (
  account weir_private.account,
  amount bigint,
  denials jsonb
);

create function weir_private.check_cost(call weir_private.call, rule weir_private.transitions)
returns weir_private.charge language plpgsql as $$
declare
  v_amount bigint := weir_private.valid_number('amount', weir_private.evaluate_required(
    'the cost', call.lifecycle, call.subject, rule.cost_amount)::bigint, 0);
  v_owner text collate "C";
  v_account weir_private.account;
begin
  if v_amount = 0 then
    return (null, null, '[]')::weir_private.charge;
  end if;
  v_owner := weir_private.valid_key('owner', weir_private.evaluate_required(
    'the owner to charge', call.lifecycle, call.subject, rule.cost_owner));
  v_account := case
    when call.locks then weir_private.open_account(v_owner, rule.cost_bucket)
    else weir_private.view_account(v_owner, rule.cost_bucket, call.at)
  end;

  return (v_account, v_amount, case
    when weir_private.passes_guard(v_account, -v_amount, null) then '[]'
    else jsonb_build_array(weir_private.shortfall(
      v_owner, v_account.bucket, -v_amount, v_account.available, v_account.minimum_balance))
  end)::weir_private.charge;
end
$$;

create function weir_private.take_charge(call weir_private.call, charge weir_private.charge)
returns void language plpgsql as $$
declare
  v_result weir.credit_result := weir_private.append_entry(
    charge.account, 'deduct', -charge.amount, format('%s %s', call.transition, call.lifecycle),
    jsonb_build_object(
      'lifecycle', call.lifecycle, 'subject', call.subject, 'transition', call.transition));
begin
  if (charge.account).has_grants then
    perform weir_private.spend_grants(charge.account, v_result.balance);
  end if;
end
$$;

-- Gives back whatever is left of the charges of the moves undone, in lock order.
create function weir_private.refund_charges(moves weir_private.history[]) returns void
language plpgsql as $$
declare
  v_move weir_private.history;
  v_entry weir_private.credit_entries;
begin
  for v_move in
    select * from unnest(moves) m where m.charged_owner is not null
    order by m.charged_owner collate "C"
  loop
    perform weir_private.lock_owner(v_move.charged_owner, ids => 0);
    v_entry := weir_private.find_entry(v_move.charged_owner, v_move.charge_entry_id);
    if weir_private.reversed(v_entry, 'refund') < -v_entry.amount then
      perform weir.refund_credits(
        v_entry.owner, v_entry.entry_id, description => 'rollback of ' || v_entry.description,
        metadata => v_entry.metadata);
    end if;
  end loop;
end
$$;

-- The bookkeeping of a move that has been allowed, and the plan for the caller's part of it.

-- Moves the record and appends to history. Returns the record as it now is.
create function weir_private.record_move(
  call weir_private.call, record weir_private.records, kind text,
  charged_owner text default null, charge_entry_id bigint default null
) returns weir_private.records language plpgsql as $$
declare
  v_leaves boolean := call.to_state <> record.state;
  v_counter jsonb := record.counters -> call.transition;
  v_moved weir_private.records;
begin
  if record.first_history_id is null then
    record := weir_private.adopt(record);
  end if;

  insert into weir_private.history values (
    default, call.at, record.version + 1, call.system, call.lifecycle, call.subject, kind,
    call.transition, record.state, call.to_state, call.actor, call.reason, call.payload,
    charged_owner, charge_entry_id, record.head_id, record.entered_at, record.expires_at,
    record.warned_until, v_counter)
  returning history_id into v_moved.head_id;

  update weir_private.records r
  set state = call.to_state, version = r.version + 1, head_id = v_moved.head_id,
      moved_in = case when kind <> 'direct_write' then pg_current_xact_id() end,
      entered_at = case when v_leaves then call.at else r.entered_at end,
      expires_at = case when not v_leaves then r.expires_at end,
      warned_until = case when not v_leaves then r.warned_until end,
      counters = case when call.transition is null then r.counters
        else r.counters || jsonb_build_object(call.transition, jsonb_build_array(
          coalesce((v_counter -> 0)::bigint, 0) + 1, call.at)) end
  where r.lifecycle = call.lifecycle and r.subject = call.subject
  returning * into v_moved;

  if v_leaves and record.expires_at is not null then
    perform weir_private.schedule_expiry(v_moved);
  end if;
  return v_moved;
end
$$;

-- Gives a stay the expiry that its state's ttl asks for, unless it has one. This comes after the
-- write and the hooks, which may set the column that the ttl is read from.
create function weir_private.start_stay(record weir_private.records) returns boolean
language plpgsql as $$
begin
  if record.expires_at is not null then
    return false;
  end if;
  record.expires_at := weir_private.expiry_of_stay(
    weir_private.find_state(record.lifecycle, record.state), record.subject, record.entered_at);
  if record.expires_at is null then
    return false;
  end if;
  perform weir_private.save_record(record), weir_private.schedule_expiry(record);
  return true;
end
$$;

create function weir_private.check_changes(call weir_private.call) returns void
language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(call.lifecycle);
begin
  if jsonb_typeof(call.changes) <> 'object' then
    perform weir_private.bad_argument('invalid_changes', 'changes must be a JSON object');
  end if;
  perform weir_private.bad_argument(
    'invalid_changes',
    format(case when c.name is null then 'changes names %s, which is not a column'
                else 'changes may not set column %s' end, weir_private.quoted(key)),
    jsonb_build_object('column', key))
  from jsonb_object_keys(call.changes) key
  left join weir_private.find_column(to_regclass(v_lifecycle.table_sql), key) c on true
  where c.name is null or not c.is_writable
     or key in (v_lifecycle.key_column, v_lifecycle.state_column);
end
$$;

-- The statement that write_subject runs when the write has `changes`.
create function weir_private.update_with_changes(call weir_private.call) returns text
language sql stable as $$
  select weir_private.update_sql(weir_private.find_lifecycle(call.lifecycle), '$1', '$2', format(
    ', (%s) = (select %s from pg_catalog.jsonb_populate_record(t.*, $3) c)',
    weir_private.column_list(names, ''), weir_private.column_list(names, 'c.')))
  from (select array(select jsonb_object_keys(call.changes))) changed (names)
  where names <> '{}'
$$;

create function weir_private.hooks_for(
  lifecycle text, names text[], context weir.transition_context
) returns weir_private.hook[] language sql stable as $$
  select array_agg((
    format(
      'select %s(t.*, $2) from %s t where %s', name, l.table_sql, weir_private.key_is(l, '$1')),
    context)::weir_private.hook order by place)
  from weir_private.find_lifecycle(lifecycle) l, unnest(names) with ordinality h (name, place)
  where name is not null
$$;

create function weir_private.plan_effects(call weir_private.call, rule weir_private.transitions)
returns weir_private.call language plpgsql as $$
declare
  v_source weir_private.states;
  v_target weir_private.states;
begin
  if call.to_state <> call.state then
    v_source := weir_private.find_state(call.lifecycle, call.state);
    v_target := weir_private.find_state(call.lifecycle, call.to_state);
  end if;

  call.has_effects := true;
  call.before := weir_private.read_columns(
    call.lifecycle, call.subject, array(select distinct unnest(v_target.stamps || rule.snapshots)));
  call.changes := coalesce(call.changes, '{}') || (
    select coalesce(jsonb_object_agg(stamp, weir_private.utc_text(call.at)), '{}')
    from unnest(v_target.stamps) stamp);
  if rule.has_hooks then
    call.hooks := weir_private.hooks_for(
      call.lifecycle, array[v_source.on_exit, rule.handler, v_target.on_enter],
      weir_private.context_of(call));
  end if;
  return call;
end
$$;

-- The part of a move's effects that needs the row as the write and the hooks left it.
create function weir_private.finish_effects(call weir_private.call) returns void
language plpgsql as $$
declare
  v_rule weir_private.transitions := weir_private.find_transition(call.lifecycle, call.transition);
  v_record weir_private.records;
begin
  select * into v_record from weir_private.records r
  where r.lifecycle = call.lifecycle and r.subject = call.subject;
  if found and call.to_state <> call.state then
    perform weir_private.start_stay(v_record);
  end if;
  if found and call.before <> '{}' then
    insert into weir_private.column_images values (
      (call.result).history_id, call.before,
      weir_private.read_columns(call.lifecycle, call.subject, v_rule.snapshots));
  end if;
  perform weir_private.enqueue_for(
    call.lifecycle, call.subject, v_rule.enqueues, call.transition, (call.result).history_id);
end
$$;

-- The sweep marks the schedule that it is running. Only that makes a move an expiry.
create function weir_private.is_expiring(call weir_private.call) returns boolean
language sql as $$
  select exists (
    select from weir_private.schedules s
    where s.lifecycle = call.lifecycle and s.subject = call.subject and s.kind = 'expiry'
      and s.status = 'running')
$$;

-- Waiting lifts nothing if a deadline or a seal comes first.
create function weir_private.transition_denied(
  call weir_private.call, rule weir_private.transitions, record weir_private.records, denials jsonb
) returns weir_private.call language plpgsql as $$
declare
  v_later weir_private.call := call;
begin
  call := weir_private.denied(call, record.version, denials);
  v_later.at := (call.result).retry_at;
  if v_later.at is not null and weir_private.rule_denials(v_later, rule, record) <> '[]' then
    call.result.retry_at := null;
  end if;
  return call;
end
$$;

create function weir_private.decide_transition(call weir_private.call, record weir_private.records)
returns weir_private.call language plpgsql as $$
declare
  v_rule weir_private.transitions;
  v_denials jsonb := '[]'::jsonb;
  v_quotas record;
  v_charge weir_private.charge;
begin
  select * into v_rule from weir_private.transitions t
  where t.lifecycle = call.lifecycle and t.transition = call.transition;
  call.to_state := v_rule.to_state;
  if (call.state = any (v_rule.from_states) and v_rule.revision >= call.revision) is not true then
    return weir_private.denied(call, record.version, weir_private.wrong_start(call, v_rule));
  end if;

  -- Hooks can fail, and try_ then returns a refusal: run_hooks makes the call again where it can
  -- undo it. Hits must stay spent, so if there are any, they are decided here first.
  call.delegates := v_rule.has_hooks and call.mode = 'try';
  if call.delegates and (v_rule.rate_limits is null or call.system or call.receipt is not null) then
    return call;
  end if;

  if v_rule.has_checks or not weir_private.may_run(v_rule.run_by, call.system)
     or call.expected_version <> record.version or call.at < record.frozen_until then
    v_denials := weir_private.rule_denials(call, v_rule, record)
      || weir_private.guard_denials(call, v_rule.guards, weir_private.context_of(call));
  end if;
  if v_rule.quotas is not null and call.to_state <> call.state then
    v_quotas := weir_private.quota_denials(call, v_rule.quotas, null);
    v_denials := v_denials || v_quotas.denials;
    call.quotas := v_rule.quotas;
    call.scopes := v_quotas.scopes;
  end if;
  if v_rule.cost_amount is not null then
    v_charge := weir_private.check_cost(call, v_rule);
    v_denials := v_denials || v_charge.denials;
  end if;
  if v_rule.rate_limits is not null and not call.system then
    v_denials :=
      v_denials || weir_private.rate_denials(call, v_rule, record.version, v_denials = '[]');
  end if;

  if v_denials <> '[]' then
    call.delegates := false;
    return weir_private.transition_denied(call, v_rule, record, v_denials);
  elsif call.delegates then
    call.receipt := weir_private.new_receipt(
      call.lifecycle, call.subject, call.transition, call.actor, record.version);
    return call;
  elsif call.mode in ('check', 'prepare') then
    call.result := weir_private.allowed(call, record.version, null);
    return call;
  end if;
  return weir_private.start_transition(call, v_rule, record, v_charge);
end
$$;

create function weir_private.start_transition(
  call weir_private.call, rule weir_private.transitions, record weir_private.records,
  charge weir_private.charge
) returns weir_private.call language plpgsql as $$
begin
  if charge.amount is not null then
    perform weir_private.take_charge(call, charge);
  end if;
  record := weir_private.record_move(
    call, record,
    case when call.system and weir_private.is_expiring(call) then 'expiry' else 'transition' end,
    (charge.account).owner, (charge.account).next_id);
  call.result := weir_private.allowed(call, record.version, record.head_id);
  call.writes := true;
  if rule.has_effects then
    return weir_private.plan_effects(call, rule);
  end if;
  return call;
end
$$;

create function weir_private.decide_override(call weir_private.call, record weir_private.records)
returns weir_private.call language plpgsql as $$
begin
  perform weir_private.declared_state(
    call.lifecycle, weir_private.valid_name('state', call.to_state), call.revision);
  record := weir_private.record_move(call, record, 'override');
  call.result := weir_private.allowed(call, record.version, record.head_id);
  call.writes := true;
  call.has_effects := true;
  return call;
end
$$;

-- The moves that a rollback would undo, newest first: the last one, or all after `to_history_id`.
-- Each move points at the one before it, and a rollback only winds the record's pointer back, so
-- rollbacks and what they undid are never in this chain.
create function weir_private.moves_to_undo(record weir_private.records, to_history_id bigint)
returns weir_private.history[] language sql stable as $$
  with recursive chain as (
    select h as move from weir_private.history h
    where (h.lifecycle, h.subject, h.history_id)
      = (record.lifecycle, record.subject, record.head_id)
      and h.history_id > coalesce(to_history_id, 0)
    union all
    select h from chain, weir_private.history h
    where (h.lifecycle, h.subject, h.history_id)
          = (record.lifecycle, record.subject, (chain.move).prior_head_id)
      and h.history_id > to_history_id
  )
  select array_agg(move order by (move).history_id desc) from chain
$$;

-- Whether undoing the moves back to `oldest` ends at this history row. A row that was itself a
-- move must be the very one before. Any other, such as a freeze, must lie in the stay before.
create function weir_private.leads_back_to(
  record weir_private.records, oldest weir_private.history, history_id bigint
) returns boolean language sql stable as $$
  select exists (
    select from weir_private.history h
    where (h.lifecycle, h.subject, h.history_id)
          = (record.lifecycle, record.subject, leads_back_to.history_id)
      and h.history_id >= record.first_history_id and h.to_state = oldest.from_state
      and case when h.prior_entered_at is not null then h.history_id = oldest.prior_head_id
               else h.history_id >= coalesce(oldest.prior_head_id, 0) end)
$$;

-- Why these moves cannot be undone, whoever asks and whenever. The first reason stops the rest.
create function weir_private.no_way_back(
  call weir_private.call, record weir_private.records, moves weir_private.history[]
) returns jsonb language plpgsql as $$
declare
  v_move weir_private.history;
begin
  if moves is null then
    return weir_private.denial('nothing_to_roll_back', 'there is no move to undo');
  elsif call.to_history_id is not null
     and not weir_private.leads_back_to(record, moves[cardinality(moves)], call.to_history_id) then
    return weir_private.denial('unknown_history', format(
      'history row %s is not on the way that it took to its state', call.to_history_id));
  end if;

  foreach v_move in array moves loop
    if v_move.kind <> 'transition' then
      return weir_private.denial(
        'not_a_transition', format('its %s cannot be undone', replace(v_move.kind, '_', ' ')),
        jsonb_build_object('kind', v_move.kind, 'history_id', v_move.history_id));
    elsif (weir_private.find_transition(call.lifecycle, v_move.transition)).transition is null
       or (weir_private.find_state(call.lifecycle, v_move.from_state)).state is null then
      return weir_private.denial('unknown_transition', format(
        'the definition no longer has %s from %s',
        weir_private.quoted(v_move.transition), weir_private.quoted(v_move.from_state)));
    end if;
  end loop;
  return null;
end
$$;

create function weir_private.context_of_move(call weir_private.call, move weir_private.history)
returns weir.transition_context language sql immutable
return row(
  (call).lifecycle, (move).transition, (move).from_state, (move).to_state, (call).actor,
  (call).reason, (move).payload, (call).system, (call).at
)::weir.transition_context;

-- What stands against undoing one move. `restored` is the row's columns as they were before it.
create function weir_private.undo_denials(
  call weir_private.call, move weir_private.history, rule weir_private.transitions, restored jsonb
) returns jsonb language plpgsql as $$
declare
  v_name text := weir_private.quoted(move.transition);
  v_figures jsonb :=
    jsonb_build_object('transition', move.transition, 'history_id', move.history_id);
  v_denials jsonb := weir_private.actor_denials(call, rule);
begin
  if rule.irreversible then
    v_denials :=
      v_denials || weir_private.denial('irreversible', v_name || ' is irreversible', v_figures);
  end if;
  if rule.handler is not null and rule.compensation is null then
    v_denials := v_denials || weir_private.denial(
      'no_compensation', v_name || ' has a handler but no compensation', v_figures);
  end if;
  if call.at >= weir_private.add_utc(move.created_at, rule.rollback_within) then
    v_denials := v_denials || weir_private.denial(
      'rollback_window_passed', format('the time to undo %s has passed', v_name), v_figures);
  end if;

  -- Whoever made the move has passed its guards. Anyone else must show that they could have.
  if call.actor is distinct from move.actor and not call.system then
    v_denials := v_denials || weir_private.guard_denials(
      call, rule.guards, weir_private.context_of_move(call, move),
      restored || jsonb_build_object(
        (weir_private.find_lifecycle(call.lifecycle)).state_column, move.from_state));
  end if;
  return v_denials;
end
$$;

-- `restored` holds the columns that undoing the later moves has already put back.
create function weir_private.snapshot_denials(call weir_private.call, after jsonb, restored jsonb)
returns jsonb language sql as $$
  select coalesce(jsonb_agg(weir_private.denial(
    'snapshot_changed', format('column %s has changed since', weir_private.quoted(was.key)),
    jsonb_build_object('column', was.key)) -> 0), '[]')
  from weir_private.read_columns(
         call.lifecycle, call.subject, array(select jsonb_object_keys(after))) now,
       jsonb_each(after) was
  where (now || restored) -> was.key <> was.value
$$;

-- What undoing some moves comes to.
create type weir_private.undo_plan as (
  record weir_private.records,
  columns jsonb,
  hooks weir_private.hook[],
  ignores_freeze boolean,
  denials jsonb
);

create function weir_private.plan_undo(
  call weir_private.call, record weir_private.records, moves weir_private.history[]
) returns weir_private.undo_plan language plpgsql as $$
declare
  v_move weir_private.history;
  v_rule weir_private.transitions;
  v_image weir_private.column_images;
  v_plan weir_private.undo_plan := (null, '{}', null, true, '[]')::weir_private.undo_plan;
begin
  foreach v_move in array moves loop
    v_rule := weir_private.find_transition(call.lifecycle, v_move.transition);
    select * into v_image from weir_private.column_images i where i.history_id = v_move.history_id;
    if found then
      v_plan.denials := v_plan.denials
        || weir_private.snapshot_denials(call, v_image.after, v_plan.columns);
      v_plan.columns := v_plan.columns || v_image.before;
    end if;
    v_plan.denials := v_plan.denials
      || weir_private.undo_denials(call, v_move, v_rule, v_plan.columns);
    v_plan.ignores_freeze := v_plan.ignores_freeze and 'freeze' = any (v_rule.ignores);
    v_plan.hooks := v_plan.hooks || weir_private.hooks_for(
      call.lifecycle, array[v_rule.compensation], weir_private.context_of_move(call, v_move));

    record.state := v_move.from_state;
    record.head_id := v_move.prior_head_id;
    record.entered_at := v_move.prior_entered_at;
    record.counters := jsonb_strip_nulls(
      record.counters || jsonb_build_object(v_move.transition, v_move.prior_counter));
    if v_move.from_state <> v_move.to_state then
      record.expires_at := v_move.prior_expires_at;
      record.warned_until := v_move.prior_warned_until;
    end if;
  end loop;
  v_plan.record := record;
  return v_plan;
end
$$;

-- All of the restored state's quotas; or, if the state stays, those whose scope is restored.
create function weir_private.quotas_reentered(call weir_private.call, columns jsonb)
returns weir_private.quota[] language sql as $$
  select array_agg(q.quota order by q.place)
  from (select quota, row_number() over () as place
        from unnest((weir_private.find_state(call.lifecycle, call.to_state)).quotas) quota) q,
       weir_private.read_columns(call.lifecycle, call.subject, (q.quota).scope) scope
  where call.to_state <> call.state
     or exists (select from jsonb_each(scope) c where columns -> c.key <> c.value)
$$;

create function weir_private.start_rollback(
  call weir_private.call, plan weir_private.undo_plan, moves weir_private.history[]
) returns weir_private.call language plpgsql as $$
declare
  v_record weir_private.records := plan.record;
  v_history_id bigint;
begin
  perform weir_private.refund_charges(moves);
  v_record.version := v_record.version + 1;
  v_record.moved_in := pg_current_xact_id();
  perform weir_private.save_record(v_record);
  if exists (select from unnest(moves) m where m.from_state <> m.to_state) then
    perform weir_private.schedule_expiry(v_record);
  end if;

  insert into weir_private.history (
    lifecycle, subject, kind, transition, from_state, to_state, version, actor, reason, system,
    created_at, payload)
  values (
    call.lifecycle, call.subject, 'rollback', moves[1].transition, call.state, call.to_state,
    v_record.version, call.actor, call.reason, call.system, call.at,
    jsonb_build_object('undone', array(select m.history_id from unnest(moves) m)))
  returning history_id into v_history_id;

  call.result := weir_private.allowed(call, v_record.version, v_history_id);
  call.writes := true;
  call.changes := plan.columns;
  call.hooks := plan.hooks;
  return call;
end
$$;

create function weir_private.decide_rollback(call weir_private.call, record weir_private.records)
returns weir_private.call language plpgsql as $$
declare
  v_moves weir_private.history[] := weir_private.moves_to_undo(record, call.to_history_id);
  v_denials jsonb;
  v_plan weir_private.undo_plan;
  v_quotas record;
begin
  perform weir_private.attached_lifecycle(call.lifecycle, call.revision);
  v_denials := weir_private.no_way_back(call, record, v_moves);
  if v_denials is not null then
    return weir_private.denied(call, record.version, v_denials);
  end if;

  v_plan := weir_private.plan_undo(call, record, v_moves);
  call.to_state := (v_plan.record).state;
  call.delegates := v_plan.hooks is not null and call.mode = 'try';
  if call.delegates then
    return call;
  end if;

  v_denials := weir_private.standing_denials(
    call, record, case when v_plan.ignores_freeze then '{freeze}' else '{}' end::text[]
  ) || v_plan.denials;
  call.quotas := weir_private.quotas_reentered(call, v_plan.columns);
  if call.quotas is not null then
    v_quotas := weir_private.quota_denials(call, call.quotas, v_plan.columns);
    v_denials := v_denials || v_quotas.denials;
    call.scopes := v_quotas.scopes;
  end if;

  if v_denials <> '[]' then
    return weir_private.denied(call, record.version, v_denials);
  elsif call.mode = 'check' then
    call.result := weir_private.allowed(call, record.version, null);
    return call;
  end if;
  return weir_private.start_rollback(call, v_plan, v_moves);
end
$$;

-- The one pipeline. Steps that touch the user's table run as the caller, under the caller's grants,
-- policies and search_path. Steps that touch our tables run as the installer.
--
--   lock_subject    caller     locks the row, and reads its state      (generated)
--   decide          installer  checks the rules; moves the record, appends history, charges
--   write_subject   caller     updates the row                         (generated)
--   run_hooks       caller     runs handlers, hooks and compensations
--   finish          installer  checks what those did; schedules, enqueues; answers
--
-- A role may execute each step but cannot name any, so it gets them only in this order.

create function weir_private.request_of(call weir_private.call) returns jsonb
language sql stable
return jsonb_strip_nulls(jsonb_build_object(
  'operation', (call).operation, 'transition', (call).transition,
  'to_history_id', (call).to_history_id));

-- The first result of the call's idempotency key, marked as replayed; null if the key is new.
create function weir_private.replay_call(call weir_private.call) returns weir.transition_result
language plpgsql as $$
declare
  v_first weir_private.transition_requests;
begin
  select * into v_first from weir_private.transition_requests q
  where q.lifecycle = call.lifecycle and q.subject = call.subject
    and q.idempotency_key = call.idempotency_key;
  if not found then
    return null;
  end if;
  perform weir_private.require_same_request(
    call.idempotency_key, v_first.request, weir_private.request_of(call));
  return jsonb_populate_record(call.result, v_first.result || '{"replayed": true}');
end
$$;

create function weir_private.decide(call weir_private.call) returns weir_private.call
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_record weir_private.records;
begin
  call.subject := weir_private.valid_key('subject', call.subject);
  if not (call.actor, call.reason, call.payload, call.changes, call.idempotency_key) is null then
    perform weir_private.check_options(call);
    perform weir_private.check_changes(call) where call.changes is not null;
  end if;
  if call.system and call.locks then
    perform weir_private.require_manage(call.caller, 'make a system call');
  end if;
  if call.state is null then
    perform weir_private.attached_lifecycle(call.lifecycle, call.revision);
    perform weir_private.require_subject(call) where call.operation = 'override';
    return weir_private.denied(call, null, jsonb_build_array(weir_private.unknown_subject(call)));
  end if;

  if call.idempotency_key is not null then
    call.result := weir_private.replay_call(call);
    if (call.result).replayed then
      return call;
    end if;
  end if;

  call.at := weir_private.now();
  v_record := weir_private.read_record(call.lifecycle, call.subject, call.state);
  call := case call.operation
    when 'transition' then weir_private.decide_transition(call, v_record)
    when 'rollback' then weir_private.decide_rollback(call, v_record)
    else weir_private.decide_override(call, v_record)
  end;

  if call.writes and call.changes is not null then
    call.update_sql := weir_private.update_with_changes(call);
  end if;
  if call.writes and call.idempotency_key is not null then
    insert into weir_private.transition_requests values (
      call.lifecycle, call.subject, call.idempotency_key, weir_private.request_of(call),
      to_jsonb(call.result));
  end if;
  return call;
end
$$;

-- This runs under the caller's search_path, so it uses no operator, and qualifies every name.
-- It cannot name weir_private either, which is why a delegated call re-enters by the public door.
create function weir_private.run_hooks(call weir_private.call) returns weir_private.call
language plpgsql as $$
declare
  v_hook record;
begin
  if call.delegates then
    begin
      call.result := case
        when call.transition is null then weir.rollback_transition(
          call.lifecycle, call.subject, call.actor, call.reason, call.to_history_id, call.system,
          call.expected_version, call.idempotency_key)
        else weir.apply_transition(
          call.lifecycle, call.subject, call.transition, call.actor, call.reason, call.payload,
          call.changes, call.system, call.expected_version, call.idempotency_key, call.receipt)
      end;
    exception when sqlstate 'WR002' or sqlstate 'WR003' then
      get stacked diagnostics call.error = pg_exception_detail;
    end;
  elsif call.hooks is not null and call.written_state is not null then
    begin
      for v_hook in select * from pg_catalog.unnest(call.hooks) loop
        execute v_hook.statement using call.subject, v_hook.context;
      end loop;
    exception
      when transaction_rollback or insufficient_resources or program_limit_exceeded
        or operator_intervention or lock_not_available or system_error or internal_error
        or sqlstate 'WR104' or sqlstate 'WR105' then
        raise;
      when others then
        get stacked diagnostics call.error = message_text, call.error_state = returned_sqlstate;
    end;
  end if;
  return call;
end
$$;

-- The result of a call whose hooks failed, or whose delegate was refused.
create function weir_private.failed_result(call weir_private.call) returns weir.transition_result
language plpgsql as $$
begin
  if call.delegates then
    return jsonb_populate_record(null::weir.transition_result, call.error::jsonb);
  end if;
  return (weir_private.denied(call, (call.result).version - 1, weir_private.denial(
    'handler_failed', 'a handler failed: ' || call.error,
    jsonb_build_object('error', call.error, 'sqlstate', call.error_state)))).result;
end
$$;

create function weir_private.finish(call weir_private.call) returns weir.transition_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
begin
  if call.error is not null then
    call.result := weir_private.failed_result(call);
  elsif call.writes then
    if call.written_state is distinct from call.to_state then
      perform weir_private.reject_write(
        call.lifecycle, call.subject,
        'a trigger or policy on its table kept the state from changing');
    end if;
    if call.quotas is not null then
      perform weir_private.require_same_scopes(call);
    end if;
    if call.has_effects then
      perform weir_private.finish_effects(call);
    end if;
  end if;

  if not (call.result).ok and (call.mode = 'apply' or call.writes) then
    perform weir_private.raise_denial(call);
  end if;
  return call.result;
end
$$;

create function weir_private.run_call(call weir_private.call) returns weir.transition_result
language sql
return weir_private.finish(weir_private.run_hooks(weir_private.write_subject(
  weir_private.decide(weir_private.lock_subject(call)))));

create function weir.apply_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null, receipt text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, true, 'transition', 'apply', transition, actor, reason, payload, changes,
  system, expected_version, idempotency_key, receipt));

comment on function weir.apply_transition is
'Moves a subject, or raises WR002 with every denial. `changes` sets other columns in the same write.
`system` needs the manage level. With a `receipt` it spends no rate limit hits; with the word
"required" there, a transition that has hits to spend is denied as receipt_required.';

create function weir.try_apply_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null, receipt text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, true, 'transition', 'try', transition, actor, reason, payload, changes,
  system, expected_version, idempotency_key, receipt));

comment on function weir.try_apply_transition is
'Like weir.apply_transition, but returns a refusal as a row with `ok` false.';

create function weir.check_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null, receipt text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, false, 'transition', 'check', transition, actor, reason, payload, changes,
  system, expected_version, idempotency_key, receipt));

comment on function weir.check_transition is
'What weir.try_apply_transition would answer now. Takes no lock, writes nothing, runs no hooks.';

create function weir.prepare_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null, receipt text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, true, 'transition', 'prepare', transition, actor, reason, payload, changes,
  system, expected_version, idempotency_key, receipt));

comment on function weir.prepare_transition is
'Like weir.check_transition, but takes the locks, so that the answer holds for the transaction. It
is the step before weir.spend_transition_hits.';

create type weir.transition_option as (
  transition text,
  to_state text,
  ok boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.transition_option is
'One way out of a state, as weir.check_transition sees it.';

create function weir_private.list_options(call weir_private.call)
returns setof weir.transition_option
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_result weir.transition_result;
begin
  perform weir_private.require_subject(call);
  for call.transition in
    select t.transition from weir_private.transitions t
    where t.lifecycle = call.lifecycle and call.state = any (t.from_states) order by t.transition
  loop
    v_result := (weir_private.decide(call)).result;
    return next (call.transition, v_result.to_state, v_result.ok, v_result.denials,
                 v_result.retry_at)::weir.transition_option;
  end loop;
end
$$;

create function weir.list_transitions(
  lifecycle text, subject text, actor text default null, system boolean default false
) returns setof weir.transition_option language sql
return weir_private.list_options(weir_private.lock_subject(weir_private.new_call(
  lifecycle, subject, false, 'transition', 'check', actor => actor, system => system)));

comment on function weir.list_transitions is
'Every way out of the subject''s state, by name, with its denials. Takes no lock.';

create function weir.override_state(
  lifecycle text, subject text, state text, actor text default null, reason text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, true, 'override', 'apply', actor => actor, reason => reason,
  to_state => state));

comment on function weir.override_state is
'Puts a subject in a state past every rule, quotas included, and logs it. It runs no hooks and sets
no stamps, but starts the state''s ttl.';

create function weir.rollback_transition(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, true, 'rollback', 'apply', null, actor, reason, null, null, system,
  expected_version, idempotency_key, to_history_id => to_history_id));

comment on function weir.rollback_transition is
'Undoes the last transition that still stands, or all after a history row, or raises WR003. It
restores the entry time, counters, stamps, snapshots and expiry, refunds charges, and runs
compensations.';

create function weir.try_rollback_transition(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, true, 'rollback', 'try', null, actor, reason, null, null, system,
  expected_version, idempotency_key, to_history_id => to_history_id));

comment on function weir.try_rollback_transition is
'Like weir.rollback_transition, but returns a refusal as a row with `ok` false.';

create function weir.check_rollback(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, false, 'rollback', 'check', null, actor, reason, null, null, system,
  expected_version, idempotency_key, to_history_id => to_history_id));

comment on function weir.check_rollback is
'What weir.try_rollback_transition would answer now. Takes no lock and writes nothing.';

-- Sets the freeze, or with a null `until` lifts it. Returns whether the subject was frozen.
create function weir_private.set_freeze(call weir_private.call, until timestamptz) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_record weir_private.records := weir_private.claim_record(call);
  v_now timestamptz := weir_private.now();
  v_was_frozen boolean := coalesce(v_now < v_record.frozen_until, false);
begin
  if until is null and not v_was_frozen then
    return false;
  elsif until <> 'infinity' then
    perform weir_private.valid_future('until', until, v_now);
  end if;

  v_record.frozen_until := until;
  v_record.frozen_reason := call.reason;
  perform weir_private.save_record(v_record);
  perform weir_private.wake_schedules(call.lifecycle, call.subject);
  perform weir_private.log_event(
    v_record, case when until is null then 'unfreeze' else 'freeze' end, v_now,
    actor => call.actor, reason => call.reason,
    payload => case when until < 'infinity' then
      jsonb_build_object('until', weir_private.utc_text(until)) end);
  return v_was_frozen;
end
$$;

create function weir.freeze_subject(
  lifecycle text, subject text, until timestamptz default null, actor text default null,
  reason text default null
) returns boolean language sql
return weir_private.set_freeze(
  weir_private.lock_subject(
    weir_private.new_call(lifecycle, subject, true, actor => actor, reason => reason)),
  coalesce(until, 'infinity'));

comment on function weir.freeze_subject is
'Refuses the subject''s transitions, but for those that ignore a freeze, until a time or until it is
lifted. Replaces any earlier freeze, and returns whether there was one.';

create function weir.unfreeze_subject(lifecycle text, subject text, actor text default null)
returns boolean language sql
return weir_private.set_freeze(
  weir_private.lock_subject(weir_private.new_call(lifecycle, subject, true, actor => actor)), null);

comment on function weir.unfreeze_subject is
'Lifts a freeze. Returns whether the subject was frozen.';

create function weir_private.move_expiry(call weir_private.call, expires_at timestamptz)
returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_record weir_private.records := weir_private.claim_record(call);
begin
  if (weir_private.find_state(call.lifecycle, call.state)).expires_via is null then
    perform weir_private.bad_argument(
      'state_never_expires',
      format('state %s has no expires_via', weir_private.quoted(call.state)));
  end if;
  v_record.expires_at := case
    when expires_at is null then 'infinity'
    else weir_private.valid_instant('expires_at', expires_at)
  end;
  perform weir_private.save_record(v_record), weir_private.schedule_expiry(v_record);
  perform weir_private.log_event(
    v_record, 'expiry_moved', weir_private.now(), actor => call.actor, reason => call.reason,
    payload => jsonb_build_object('expires_at', weir_private.utc_text(expires_at)));
  return expires_at;
end
$$;

create function weir.set_expiry(
  lifecycle text, subject text, expires_at timestamptz, actor text default null,
  reason text default null
) returns timestamptz language sql
return weir_private.move_expiry(
  weir_private.lock_subject(
    weir_private.new_call(lifecycle, subject, true, actor => actor, reason => reason)),
  expires_at);

comment on function weir.set_expiry is
'Moves the expiry of the subject''s present stay, or with null removes it. The state''s grace and
warnings count from the new instant.';

create function weir_private.add_schedule(call weir_private.call, run_at timestamptz) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_id bigint;
begin
  perform weir_private.claim_record(call), weir_private.valid_instant('run_at', run_at);
  if (weir_private.declared_transition(call.lifecycle, call.transition)).run_by = 'user' then
    perform weir_private.bad_argument('system_not_allowed', format(
      '%s is for users only, and a schedule runs as system', weir_private.quoted(call.transition)));
  end if;

  insert into weir_private.schedules (
    lifecycle, subject, kind, transition, run_at, due_at, actor, reason)
  values (
    call.lifecycle, call.subject, 'transition', call.transition, run_at, run_at, call.actor,
    call.reason)
  returning schedule_id into v_id;
  return v_id;
end
$$;

create function weir.schedule_transition(
  lifecycle text, subject text, transition text, run_at timestamptz, actor text default null,
  reason text default null
) returns bigint language sql
return weir_private.add_schedule(
  weir_private.lock_subject(weir_private.new_call(
    lifecycle, subject, true, transition => transition, actor => actor, reason => reason)),
  run_at);

comment on function weir.schedule_transition is
'Has the sweep apply a transition later, as system. Returns the schedule''s id.';

create function weir_private.remove_schedule(call weir_private.call, schedule_id bigint)
returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_id bigint := weir_private.valid_number('schedule_id', schedule_id, 1);
begin
  perform weir_private.require_subject(call);
  delete from weir_private.schedules s
  where s.schedule_id = v_id and s.lifecycle = call.lifecycle and s.subject = call.subject
    and s.kind = 'transition';
  return found;
end
$$;

create function weir.cancel_schedule(lifecycle text, subject text, schedule_id bigint)
returns boolean language sql
return weir_private.remove_schedule(
  weir_private.lock_subject(weir_private.new_call(lifecycle, subject, true)), schedule_id);

comment on function weir.cancel_schedule is
'Removes a scheduled transition, pending or failed. Returns whether it was there.';

-- Running one due schedule: settle_schedule(attempt_schedule(claim_schedule())). The subject's row
-- lock is the claim, so any number of sweepers run each schedule once, in the usual lock order.

create type weir_private.schedule_run as (
  worked boolean,
  schedule weir_private.schedules,  -- null unless there is a transition to attempt
  transition text,
  error text,
  denials jsonb
);

-- 'live', 'deleted' (softly) or 'gone', once locked; 'busy' if someone else holds the row.
create function weir_private.try_lock_subject(lifecycle weir_private.lifecycles, subject text)
returns text language sql as $$
  select weir_private.ask(lifecycle, format($query$
    select pg_catalog.to_jsonb(coalesce(
      (select case when %1$s then 'deleted' else 'live' end %2$s for no key update skip locked),
      (select 'busy' %2$s), 'gone'))$query$,
    coalesce(lifecycle.is_deleted, 'false'),
    format('from %s t where %s', lifecycle.table_sql, weir_private.key_is(lifecycle, '$1'))
  ), subject) #>> '{}'
$$;

create function weir_private.fire_warning(
  schedule weir_private.schedules, record weir_private.records, state weir_private.states
) returns void language plpgsql as $$
begin
  delete from weir_private.schedules s where s.schedule_id = schedule.schedule_id;
  record.warned_until := greatest(record.warned_until, schedule.run_at);
  perform weir_private.save_record(record);
  perform weir_private.enqueue_for(
    record.lifecycle, record.subject, state.enqueues_on_warning, state.expires_via,
    weir_private.log_event(
      record, 'warning', weir_private.now(), state.expires_via,
      payload => jsonb_build_object('expires_at', weir_private.utc_text(record.expires_at))));
end
$$;

-- Does all that needs no transition. Returns the transition to attempt, if there is one.
create function weir_private.open_schedule(
  lifecycle weir_private.lifecycles, schedule weir_private.schedules, row_is text
) returns text language plpgsql as $$
declare
  v_record weir_private.records;
  v_state weir_private.states;
begin
  if row_is = 'gone' then
    perform weir_private.end_record(schedule.lifecycle, schedule.subject);
    return null;
  end if;
  v_record := weir_private.read_record(schedule.lifecycle, schedule.subject, weir_private.evaluate(
    schedule.lifecycle, schedule.subject, weir_private.state_sql(lifecycle)) #>> '{}');
  v_state := weir_private.find_state(schedule.lifecycle, v_record.state);

  if v_record.first_history_id is null then
    perform weir_private.adopt(v_record);  -- it changed state while detached
  elsif row_is = 'deleted' then
    update weir_private.schedules s set status = 'waiting', due_at = 'infinity'
    where s.schedule_id = schedule.schedule_id;
  elsif schedule.kind <> 'transition' and v_state.expires_via is null then
    v_record.expires_at := null;  -- a new definition took the expiry away
    perform weir_private.save_record(v_record), weir_private.schedule_expiry(v_record);
  elsif schedule.kind = 'warning' then
    perform weir_private.fire_warning(schedule, v_record, v_state);
  else
    update weir_private.schedules s set status = 'running'
    where s.schedule_id = schedule.schedule_id;
    return case schedule.kind when 'expiry' then v_state.expires_via else schedule.transition end;
  end if;
  return null;
end
$$;

-- A sweeper with no right to a table leaves its schedules to others, and spends none of their
-- attempts.
create function weir_private.claim_schedule(caller name) returns weir_private.schedule_run
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_due weir_private.schedules;
  v_lifecycle weir_private.lifecycles;
  v_row_is text;
  v_run weir_private.schedule_run;
begin
  for v_due in
    select * from weir_private.schedules s
    where s.due_at <= v_now and s.due_at < 'infinity'
      and s.lifecycle = any (array(
        select l.lifecycle from weir_private.lifecycles l
        where l.attached and has_any_column_privilege(caller, to_regclass(l.table_sql), 'update')))
    order by s.due_at
  loop
    v_lifecycle := weir_private.find_lifecycle(v_due.lifecycle);
    v_row_is := weir_private.try_lock_subject(v_lifecycle, v_due.subject);
    continue when v_row_is = 'busy';

    v_run.worked := true;
    select * into v_due from weir_private.schedules s
    where s.schedule_id = v_due.schedule_id and s.due_at <= v_now for update;
    if found then  -- else another sweeper has just run it
      v_run.transition := weir_private.open_schedule(v_lifecycle, v_due, v_row_is);
      v_run.schedule := v_due;
    end if;
    exit;
  end loop;
  return v_run;
end
$$;

-- As the caller, and so by the public door. Whatever goes wrong is the schedule's failure, not the
-- sweep's; deferred constraints are checked here for that reason.
create function weir_private.attempt_schedule(run weir_private.schedule_run)
returns weir_private.schedule_run language plpgsql as $$
begin
  if run.transition is not null then
    begin
      run.denials := (weir.try_apply_transition(
        (run.schedule).lifecycle, (run.schedule).subject, run.transition, (run.schedule).actor,
        (run.schedule).reason, system => true)).denials;
      set constraints all immediate;
    exception when others then
      run.error := sqlerrm;
    end;
  end if;
  return run;
end
$$;

create function weir_private.fail_schedule(run weir_private.schedule_run, error text) returns void
language plpgsql as $$
declare
  v_schedule weir_private.schedules := run.schedule;
  v_record weir_private.records;
begin
  update weir_private.schedules s
  set status = 'failed', due_at = null, attempts = s.attempts + 1, last_error = error
  where s.schedule_id = v_schedule.schedule_id;

  select * into v_record from weir_private.records r
  where r.lifecycle = v_schedule.lifecycle and r.subject = v_schedule.subject;
  perform weir_private.enqueue_for(
    v_record.lifecycle, v_record.subject,
    (weir_private.find_lifecycle(v_record.lifecycle)).enqueues_on_failure, run.transition,
    weir_private.log_event(
      v_record, 'schedule_failed', weir_private.now(), run.transition, v_schedule.actor, error));
end
$$;

create function weir_private.settle_schedule(run weir_private.schedule_run) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_schedule weir_private.schedules := run.schedule;
  v_codes text[];
  v_error text;
begin
  if run.transition is null then
    return coalesce(run.worked, false);
  end if;
  select array_agg(d ->> 'code'), left(coalesce(run.error, string_agg(
           format('%s: %s', d ->> 'code', d ->> 'message'), '; ')), 1000)
  into v_codes, v_error from jsonb_array_elements(run.denials) d;

  if v_error is null then
    delete from weir_private.schedules s where s.schedule_id = v_schedule.schedule_id;
  elsif run.denials @? '$[*] ? (@.code == "frozen" && !exists(@.guard))' then
    update weir_private.schedules s set status = 'waiting', due_at = r.frozen_until
    from weir_private.records r
    where s.schedule_id = v_schedule.schedule_id
      and (r.lifecycle, r.subject) = (s.lifecycle, s.subject);
  elsif v_schedule.attempts + 1 >= 5 or v_codes && array[
    'unknown_transition', 'terminal_state', 'not_from_current_state', 'sealed',
    'system_not_allowed', 'deadline_passed', 'max_occurrences_reached'
  ] then
    perform weir_private.fail_schedule(run, v_error);
  else
    update weir_private.schedules s
    set status = 'pending', attempts = s.attempts + 1, last_error = v_error,
        due_at = coalesce(weir_private.lifted_at(run.denials),
                          weir_private.now() + interval '1 minute' * 2 ^ s.attempts)
    where s.schedule_id = v_schedule.schedule_id;
  end if;
  return true;
end
$$;

-- History is append-only, but for pruning, which notes its transaction here while it deletes.
create table weir_private.pruning (in_transaction xid8 primary key);

create function weir_private.is_pruning() returns boolean
language sql as $$
  select exists (select from weir_private.pruning where in_transaction = pg_current_xact_id())
$$;

create trigger append_only before update or truncate on weir_private.history
for each statement execute function weir_private.refuse_rewrite();

create trigger append_only_but_for_pruning before delete on weir_private.history
for each statement when (not weir_private.is_pruning())
execute function weir_private.refuse_rewrite();

create function weir.prune_history(older_than interval, batch_size integer default 10000)
returns bigint language plpgsql set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_size bigint := weir_private.valid_number('batch_size', coalesce(batch_size, 10000), 1, 1000000);
  v_before timestamptz := weir_private.add_utc(weir_private.now(), -case
    when older_than = '0' then older_than else weir_private.valid_duration('older_than', older_than)
  end);
  v_ids bigint[];
begin
  insert into weir_private.pruning values (pg_current_xact_id());
  with pruned as (
    delete from weir_private.history where ctid = any (array(
      select ctid from weir_private.history where created_at < v_before
      order by created_at limit v_size))
    returning history_id
  )
  select array(select history_id from pruned) into v_ids;
  delete from weir_private.column_images where history_id = any (v_ids);
  delete from weir_private.pruning where in_transaction = pg_current_xact_id();
  return cardinality(v_ids);
end
$$;

comment on function weir.prune_history is
'Deletes one batch of the oldest history, and returns how many rows went. Counters, cooldowns and
idempotency keys stay. A transition whose row is gone can no longer be rolled back.';

-- The attached lifecycles whose table the current role may look into.
create view weir_private.readable_lifecycles as
select l.lifecycle, not row_security_active(c.oid) as sees_every_row
from weir_private.lifecycles as l
inner join pg_namespace as n on l.table_schema = n.nspname
inner join pg_class as c on n.oid = c.relnamespace and l.table_name = c.relname
where l.attached and has_schema_privilege(n.oid, 'usage') and (
  select bool_and(has_column_privilege(a.attrelid, a.attnum, 'select'))
  from pg_attribute as a
  where a.attrelid = c.oid and a.attname in (l.key_column, l.state_column)
);

create view weir_private.viewer as
select
  pg_has_role(nspowner, 'usage') as is_installer,
  array(select r.lifecycle from weir_private.readable_lifecycles as r) as lifecycles
from pg_namespace
where nspname = 'weir_private';

-- The records of the rows that the current role can see, by its own grants and policies.
create view weir_private.visible_records with (security_barrier) as
select r.lifecycle, r.subject, r.state, r.first_history_id, r.frozen_until, r.frozen_reason
from weir_private.records as r
where case
  when (select v.is_installer from weir_private.viewer as v) then true
  when r.lifecycle = any ((select v.lifecycles from weir_private.viewer as v)::text[]) then
    (weir_private.lock_subject(weir_private.new_call(r.lifecycle, r.subject, false))).state
    is not null
end;

create view weir.lifecycle_history with (security_barrier) as
select
  h.history_id, h.lifecycle, h.subject, h.kind, h.transition, h.from_state, h.to_state, h.actor,
  h.reason, h.payload, h.system, h.version, h.created_at, h.charged_owner, h.charge_entry_id
from weir_private.history as h
where (select v.is_installer from weir_private.viewer as v) or h.history_id >= (
  select r.first_history_id from weir_private.visible_records as r
  where r.lifecycle = h.lifecycle and r.subject = h.subject
);

comment on view weir.lifecycle_history is
'`kind` is creation, transition, expiry, rollback, override, direct_write, freeze, unfreeze,
expiry_moved, warning or schedule_failed. A role sees the history of the rows that it can see, since
they were inserted. The installing role sees all, that of deleted rows too.';

create function weir_private.history_of(call weir_private.call, before bigint, max_rows integer)
returns setof weir.lifecycle_history
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
begin
  perform weir_private.require_subject(call);
  return query
  select h.* from weir.lifecycle_history h
  where h.lifecycle = call.lifecycle and h.subject = call.subject
    and h.history_id < coalesce(before, 9223372036854775807)
    and h.history_id >= (select r.first_history_id from weir_private.records r
                         where r.lifecycle = call.lifecycle and r.subject = call.subject)
  order by h.history_id desc
  limit weir_private.valid_number('max_rows', coalesce(max_rows, 100), 1, 10000);
end
$$;

create function weir.subject_history(
  lifecycle text, subject text, before_history_id bigint default null, max_rows integer default 100
) returns setof weir.lifecycle_history language sql
return weir_private.history_of(
  weir_private.lock_subject(weir_private.new_call(lifecycle, subject, false)),
  before_history_id, max_rows);

comment on function weir.subject_history is
'A page of one subject''s history, newest first, without that of any earlier row with its key.';

create type weir.subject_status as (
  state text,
  entered_at timestamptz,
  version bigint,
  frozen boolean,
  frozen_until timestamptz,
  frozen_reason text,
  expires_at timestamptz
);

comment on type weir.subject_status is
'`frozen_until` is null for a freeze that lasts until it is lifted. `expires_at` is before grace.';

create function weir_private.status_of(call weir_private.call) returns weir.subject_status
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  v_record weir_private.records;
  v_frozen boolean;
begin
  perform weir_private.require_subject(call);
  v_record := weir_private.read_record(call.lifecycle, call.subject, call.state);
  v_frozen := coalesce(weir_private.now() < v_record.frozen_until, false);
  return (
    v_record.state, v_record.entered_at, v_record.version, v_frozen,
    case when v_frozen then nullif(v_record.frozen_until, 'infinity') end,
    case when v_frozen then v_record.frozen_reason end,
    nullif(v_record.expires_at, 'infinity'))::weir.subject_status;
end
$$;

create function weir.subject_status(lifecycle text, subject text) returns weir.subject_status
language sql
return weir_private.status_of(
  weir_private.lock_subject(weir_private.new_call(lifecycle, subject, false)));

comment on function weir.subject_status is 'Where a subject stands now. Takes no lock.';

create view weir.freezes as
select
  lifecycle, subject, state, nullif(frozen_until, 'infinity') as frozen_until,
  frozen_reason as reason
from weir_private.visible_records
where frozen_until > (select weir_private.now());

comment on view weir.freezes is 'The subjects that are frozen now, of those that the role can see.';

create view weir.schedules with (security_barrier) as
select
  s.schedule_id, s.lifecycle, s.subject, s.kind, s.transition, s.run_at, s.status, s.attempts,
  nullif(s.due_at, 'infinity') as next_attempt_at, s.last_error, s.actor, s.reason
from weir_private.schedules as s
where (
  select true from weir_private.visible_records as r
  where r.lifecycle = s.lifecycle and r.subject = s.subject
);

comment on view weir.schedules is
'What the sweep has yet to run, for the subjects that the role can see. `kind` is expiry, warning or
transition. `status` is pending, waiting (for a freeze to end, or a row to be restored) or failed.';

create view weir.lifecycles as
select lifecycle, table_sql as table_name, attached, revision, defined_at, definition
from weir_private.lifecycles;

comment on view weir.lifecycles is 'Every lifecycle, with the document that defined it.';

create view weir.lifecycle_edges as
select t.lifecycle, t.transition, edge.from_state, t.to_state, t.run_by
from weir_private.transitions as t, unnest(t.from_states) as edge (from_state);

comment on view weir.lifecycle_edges is
'Every move that an attached lifecycle has, with "*" spelt out.';

-- The code of the triggers on a user's table. It only passes the rows' keys and states on, to the
-- hand-written functions in plain_writes.sql and quotas.sql.

-- These names sort before the user's own triggers, so that those find the record in order.
create function weir_private.generated_name(lifecycle weir_private.lifecycles, role text)
returns text language sql stable
return format('_weir_%s_%s', (lifecycle).number, role);

create function weir_private.record_trigger_body(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$
begin
  if tg_op = 'UPDATE' then
    if new.%3$I::text collate "C" is distinct from old.%3$I::text then
      perform weir_private.reject_write(%1$L, old.%3$I::text, 'the key cannot be changed');
    end if;
    if %5$s collate "C" <> %6$s and not weir_private.was_moved(%1$L, %7$s, %6$s collate "C") then
      perform weir_private.on_direct_write(%1$L, %2$s, %7$s, %5$s collate "C", %6$s);
    end if;%8$s
  elsif tg_op = 'DELETE' then
    perform weir_private.end_record(%1$L, old.%3$I::text collate "C");
  elsif tg_op = 'TRUNCATE' then
    perform weir_private.on_truncate(%1$L);
  elsif tg_when = 'BEFORE' then
    new.%4$I := %9$L;
  else
    perform weir_private.on_insert(%1$L, %2$s, %7$s, %6$s collate "C");
  end if;
  return new;
end
$$,
  (lifecycle).lifecycle, (lifecycle).revision, (lifecycle).key_column, (lifecycle).state_column,
  weir_private.state_sql(lifecycle, 'old'), weir_private.state_sql(lifecycle, 'new'),
  format('new.%I::text collate "C"', (lifecycle).key_column),
  case when (lifecycle).is_deleted is not null then format($$
    if old.%s and not (new.%1$s) then
      perform weir_private.wake_schedules(%L, new.%I::text collate "C");
    end if;$$, substr((lifecycle).is_deleted, 3), (lifecycle).lifecycle,
    (lifecycle).key_column) end,
  (lifecycle).initial);

-- The keys of the rows that a write brought into a quota's scopes, less those that the pipeline
-- moved into the state, since it has counted them. Set operations keep this linear under any plan.
create function weir_private.entrants_sql(
  lifecycle weir_private.lifecycles, quota weir_private.quota, new_rows text, old_rows text
) returns text language sql stable
return format(
  case when old_rows is null then 'select %1$s from %4$s t where %3$s' else $$
      select subject from (
        select %1$s%2$s from %4$s t where %3$s except select %1$s%2$s from %5$s t where %3$s
      ) entered (subject)
      except
      select subject from (
        select %1$s from %4$s t where %6$s except select %1$s from %5$s t where %6$s
      ) moved (subject) where weir_private.was_moved(%7$L, subject, %8$L)$$ end,
  format('t.%I::text collate "C"', (lifecycle).key_column),
  ', ' || weir_private.column_list((quota).scope),
  weir_private.is_counted(lifecycle, (quota).state), new_rows, old_rows,
  weir_private.state_is(lifecycle, (quota).state), (lifecycle).lifecycle, (quota).state);

-- In refusing mode only a row that was in the state before can have entered a scope unchecked. That
-- quick test is all that a transition's own UPDATE pays.
create function weir_private.quota_statement(
  lifecycle weir_private.lifecycles, quota weir_private.quota, place integer, new_rows text,
  old_rows text
) returns text language sql stable
return format($$
    if exists (select from %2$s t where %1$s)%3$s then
      perform weir_private.enforce_quota(%4$L, %5$s, %6$L, %7$s, array(%8$s));
    end if;$$,
  weir_private.state_is(lifecycle, (quota).state), new_rows,
  case when old_rows is not null and not (lifecycle).logs_direct_writes then format(
    ' and exists (select from %s t where %s)',
    old_rows, weir_private.state_is(lifecycle, (quota).state)) end,
  (lifecycle).lifecycle, (lifecycle).revision, (quota).state, place,
  weir_private.entrants_sql(lifecycle, quota, new_rows, old_rows));

-- Null if the lifecycle holds plain writes to no quota.
create function weir_private.quota_statements(
  lifecycle weir_private.lifecycles, new_rows text, old_rows text
) returns text language sql stable as $$
  select string_agg(
    weir_private.quota_statement(lifecycle, q.quota, q.place, new_rows, old_rows), ''
    order by (q.quota).state, q.place)
  from weir_private.quotas_of(lifecycle.lifecycle) q
  where (q.quota).holds_plain_writes
$$;

-- Whether a statement trigger fires for a write to this partition, whichever table it names.
create function weir_private.has_statement_triggers(partition oid, trigger_name text)
returns boolean language sql stable as $$
  select bool_and(exists (select from pg_trigger where tgrelid = relid and tgname = trigger_name))
  from pg_partition_ancestors(partition)
$$;

-- Quotas are checked once per statement, so that a swap is seen whole and a bulk write counts each
-- scope once. A partition made after the definition has only row triggers, and is checked by row.
create function weir_private.quota_trigger_body(lifecycle weir_private.lifecycles, role text)
returns text language sql stable
return format($$
#variable_conflict use_column
begin%s
  return null;
end
$$, case role
  when 'quota_insert' then weir_private.quota_statements(lifecycle, 'new_rows', null)
  when 'quota_update' then weir_private.quota_statements(lifecycle, 'new_rows', 'old_rows')
  else format($$
  if weir_private.has_statement_triggers(tg_relid, %L) then
    null;
  elsif tg_op = 'INSERT' then%s
  else%s
  end if;$$,
    weir_private.generated_name(lifecycle, 'quota_insert'),
    weir_private.quota_statements(lifecycle, '(select new.*)', null),
    weir_private.quota_statements(lifecycle, '(select new.*)', '(select old.*)'))
end);

-- The kinds of trigger that a lifecycle needs. `runs` names the generated function.
create function weir_private.trigger_kinds(lifecycle weir_private.lifecycles)
returns table (name text, events text, rest text, runs text) language sql stable as $$
  select t.name, t.events, t.rest, case when t.name like 'quota%' then t.name else 'record' end
  from (
    select c.relkind = 'p', weir_private.quota_statements(lifecycle, '', null) is not null,
           format(case lifecycle.key_kind
                    when 'text' then 'old.%1$I::text collate "C" is distinct from new.%1$I::text'
                    else 'old.%1$I is distinct from new.%1$I' end, lifecycle.key_column)
    from pg_class c where c.oid = to_regclass(lifecycle.table_sql)
  ) root (is_partitioned, has_quotas, key_changed),
  lateral (values
    (true, 'initial', 'before insert',
     format('for each row when (new.%I is null)', lifecycle.state_column)),
    (true, 'born', 'after insert or delete', 'for each row'),
    (true, 'guard', 'after update',
     format('for each row when (old.%1$I is distinct from new.%1$I or %2$s%3$s)',
            lifecycle.state_column, key_changed, ' or old.' || substr(lifecycle.is_deleted, 3))),
    (true, 'truncate', 'after truncate', 'for each statement'),
    -- A row that changes partition fires no AFTER UPDATE trigger.
    (is_partitioned, 'key', 'before update', format('for each row when (%s)', key_changed)),
    (has_quotas and is_partitioned, 'quota_row', 'after insert or update', 'for each row'),
    (has_quotas, 'quota_insert', 'after insert',
     'referencing new table new_rows for each statement'),
    (has_quotas, 'quota_update', 'after update',
     'referencing old table old_rows new table new_rows for each statement')
  ) t (is_wanted, name, events, rest)
  where t.is_wanted
$$;

-- Partitions inherit row triggers, but need statement triggers of their own.
create function weir_private.wanted_triggers(lifecycle weir_private.lifecycles)
returns table (relation regclass, name text, events text, rest text, runs text)
language sql stable as $$
  select relation, weir_private.generated_name(lifecycle, t.name), t.events, t.rest,
         weir_private.generated_name(lifecycle, t.runs)
  from to_regclass(lifecycle.table_sql) root, weir_private.trigger_kinds(lifecycle) t,
       lateral (select root union select relid from pg_partition_tree(root)) tables (relation)
  where relation = root or t.rest like '%for each statement'
$$;

create function weir_private.generate_trigger_function(name text, body text) returns void
language plpgsql as $$
begin
  execute format(
    'create or replace function weir_private.%1$I() returns trigger language plpgsql '
    'security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off '
    'set jit = off as %2$L; revoke all on function weir_private.%1$I() from public', name, body);
end
$$;

-- Dropping a function drops its triggers, and needs no ownership of the table.
create function weir_private.drop_triggers(lifecycle weir_private.lifecycles, keeping text[])
returns void language plpgsql set client_min_messages = warning as $$
declare
  v_role text;
begin
  foreach v_role in array array['record', 'quota_row', 'quota_insert', 'quota_update'] loop
    continue when v_role = any (keeping);
    execute format('drop function if exists weir_private.%I() cascade',
                   weir_private.generated_name(lifecycle, v_role));
  end loop;
end
$$;

create function weir_private.generate_triggers(lifecycle weir_private.lifecycles) returns void
language plpgsql as $$
declare
  v_roles text[] := array(select distinct runs from weir_private.trigger_kinds(lifecycle));
  v_trigger record;
begin
  perform weir_private.drop_triggers(lifecycle, keeping => v_roles);
  perform weir_private.generate_trigger_function(
    weir_private.generated_name(lifecycle, role),
    case role when 'record' then weir_private.record_trigger_body(lifecycle)
              else weir_private.quota_trigger_body(lifecycle, role) end)
  from unnest(v_roles) role;

  for v_trigger in select * from weir_private.wanted_triggers(lifecycle) loop
    execute format(
      'create or replace trigger %I %s on %s %s execute function weir_private.%I()',
      v_trigger.name, v_trigger.events, v_trigger.relation, v_trigger.rest, v_trigger.runs);
  end loop;
end
$$;

-- The triggers that are missing, or that do not fire.
create function weir_private.idle_triggers(lifecycle weir_private.lifecycles)
returns table (relation regclass, name text, is_missing boolean)
language sql stable as $$
  select w.relation, w.name, true from weir_private.wanted_triggers(lifecycle) w
  where not exists (select from pg_trigger t where t.tgrelid = w.relation and t.tgname = w.name)
  union all
  select t.tgrelid, t.tgname, false from pg_trigger t
  where starts_with(t.tgname, weir_private.generated_name(lifecycle, ''))
    and t.tgenabled not in ('O', 'A')
$$;

-- The grammar of a definition, and the walk that checks a document against it.

create type weir_private.problem as (
  path text,
  message text
);

-- What the checks need to know about the document as a whole.
create type weir_private.draft as (
  definition jsonb,
  path text[],   -- the schemas that unqualified names are looked for in
  relation oid   -- null if the table was not found
);

-- A kind is one of the objects here, a leaf that leaf_problem knows, or a kind with a prefix:
-- "list of", "map of", or "one of" for words.
create view weir_private.grammar (object, key, kind, is_required) as
values
  ('lifecycle', 'name', 'name', true),
  ('lifecycle', 'table', 'text', true),
  ('lifecycle', 'key', 'column', true),
  ('lifecycle', 'column', 'column', true),
  ('lifecycle', 'initial', 'state name', true),
  ('lifecycle', 'states', 'map of state', true),
  ('lifecycle', 'transitions', 'map of transition', true),
  ('lifecycle', 'soft_delete', 'column', false),
  ('lifecycle', 'entered_at', 'instant', false),
  ('lifecycle', 'direct_writes', 'one of refuse, log', false),
  ('lifecycle', 'insert_states', 'list of state name', false),
  ('lifecycle', 'enqueues_on_failure', 'list of name', false),

  ('state', 'terminal', 'boolean', false),
  ('state', 'quotas', 'list of quota', false),
  ('state', 'min_dwell', 'duration', false),
  ('state', 'sealed_after', 'duration', false),
  ('state', 'stamps', 'list of stamp', false),
  ('state', 'ttl', 'ttl', false),
  ('state', 'grace', 'duration', false),
  ('state', 'warn_before', 'list of duration', false),
  ('state', 'expires_via', 'transition name', false),
  ('state', 'enqueues_on_warning', 'list of name', false),
  ('state', 'on_enter', 'hook', false),
  ('state', 'on_exit', 'hook', false),

  ('quota', 'max', 'amount', true),
  ('quota', 'name', 'name', false),
  ('quota', 'scope', 'list of scope', false),
  ('quota', 'checked', 'one of always, on_entry', false),

  ('transition', 'from', 'sources', true),
  ('transition', 'to', 'state name', true),
  ('transition', 'run_by', 'one of user, system, any', false),
  ('transition', 'ignores', 'list of one of freeze, seal, min_dwell', false),
  ('transition', 'requires_actor', 'boolean', false),
  ('transition', 'requires_reason', 'boolean', false),
  ('transition', 'not_before', 'instant', false),
  ('transition', 'not_after', 'instant', false),
  ('transition', 'cooldown', 'duration', false),
  ('transition', 'max_occurrences', 'count', false),
  ('transition', 'guards', 'list of guard', false),
  ('transition', 'rate_limits', 'list of rate limit', false),
  ('transition', 'costs', 'cost', false),
  ('transition', 'enqueues', 'list of name', false),
  ('transition', 'handler', 'hook', false),
  ('transition', 'compensation', 'hook', false),
  ('transition', 'snapshots', 'list of snapshot', false),
  ('transition', 'irreversible', 'boolean', false),
  ('transition', 'rollback_within', 'duration', false),

  ('rate limit', 'max_hits', 'count', true),
  ('rate limit', 'per', 'duration', true),
  ('rate limit', 'scope', 'one of actor, subject, actor_and_subject', true),

  ('cost', 'amount', 'amount', true),
  ('cost', 'owner', 'owner', true),
  ('cost', 'bucket', 'name', false);

-- The kinds that may come from {"column": ...} or {"function": ...}, and the types that fit.
create view weir_private.source_kinds (kind, literal_kind, types) as
values
  ('amount', 'count', array['smallint', 'integer', 'bigint']),
  ('instant', 'instant', array['timestamp with time zone', 'timestamp without time zone']),
  ('ttl', 'duration', array['interval', 'timestamp with time zone', 'timestamp without time zone']),
  ('owner', 'key', null);

create function weir_private.object_problems(
  draft weir_private.draft, path text, value jsonb, object text
) returns setof weir_private.problem language plpgsql as $$
begin
  return query
  select concat_ws('.', path, key), case
    when g.kind is not null then 'is required'
    else 'is an unknown key; the keys here are ' || (
      select string_agg(k.key, ', ') from weir_private.grammar k
      where k.object = object_problems.object)
  end
  from (select * from weir_private.grammar where grammar.object = object_problems.object) g
  full join weir_private.members(object_problems.value) m using (key)
  where g.kind is null or (g.is_required and m.value is null)
  union all
  select p.*
  from weir_private.grammar g, weir_private.shape_problems(
    draft, concat_ws('.', path, g.key), object_problems.value -> g.key, g.kind) p
  where g.object = object_problems.object and object_problems.value ? g.key;
end
$$;

create function weir_private.shape_problems(
  draft weir_private.draft, path text, value jsonb, kind text
) returns setof weir_private.problem language plpgsql as $$
declare
  v_inner text := substring(kind from '^(?:list|map) of (.*)');
  v_is_object boolean := kind in (select g.object from weir_private.grammar g);
begin
  if kind = 'sources' then
    return query select * from weir_private.shape_problems(draft, path, value, 'list of state name')
    where value <> '"*"';
  elsif kind like 'list of %' and jsonb_typeof(value) <> 'array' then
    return next (path, 'must be a list'::text);
  elsif (v_is_object or kind like 'map of %') and jsonb_typeof(value) <> 'object' then
    return next (coalesce(path, 'definition'), 'must be an object'::text);
  elsif kind like 'list of %' then
    return query
    select p.* from weir_private.items(shape_problems.value) i,
      weir_private.shape_problems(draft, format('%s[%s]', path, i.index), i.value, v_inner) p;
  elsif kind like 'map of %' then
    return query
    select p.* from weir_private.members(shape_problems.value) m, lateral (
      select * from weir_private.shape_problems(
        draft, path || '.' || m.key, to_jsonb(m.key), 'name')
      union all
      select * from weir_private.shape_problems(draft, path || '.' || m.key, m.value, v_inner)) p;
  elsif v_is_object then
    return query select * from weir_private.object_problems(draft, path, value, kind);
  else
    return query select path, message from weir_private.leaf_problem(draft, value, kind) message
    where message is not null;
  end if;
end
$$;

-- The checks of single values. Each returns what is wrong, or null.

create function weir_private.time_problem(value text, kind text) returns text
language plpgsql as $$
begin
  -- PostgreSQL would take a bare number for seconds, and "tomorrow" for a fixed day.
  if kind = 'duration' and value ~ '[A-Za-z:]' then
    perform weir_private.valid_duration('it', value::interval);
    return null;
  elsif kind = 'instant'
    and value ~ '^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9:.]+ ?(Z|[+-][0-9:]+)$' then
    perform weir_private.valid_instant('it', value::timestamptz);
    return null;
  end if;
  raise data_exception;
exception when data_exception then
  return format(
    case kind when 'duration' then '%s is not a duration above zero, such as "90 days"'
              else '%s is not an instant with its zone, such as "2030-01-31T12:00:00Z"' end,
    weir_private.quoted(value));
end
$$;

create function weir_private.column_problem(draft weir_private.draft, name text, kind text)
returns text language sql as $$
  select case
    when c.name is null then format('the table has no column %s', weir_private.quoted(wanted))
    when kind = 'column' then null
    when wanted = draft.definition ->> 'column' then 'must not be the state column'
    when kind = 'scope' then case when not weir_private.is_hashable(c.type_sql) then
      format('a column of type %s cannot be a scope, since it has no hash to lock by', c.type) end
    when wanted = draft.definition ->> 'key' or not c.is_writable then
      format('column %s cannot be written', weir_private.quoted(wanted))
    when kind = 'stamp' and c.type not in ('timestamptz'::regtype, 'timestamp', 'date') then
      format('column %s is %s, not a timestamp', weir_private.quoted(wanted), c.type)
  end
  from (select column_problem.name) given (wanted)
  left join weir_private.find_column(draft.relation, wanted) c on true
  where draft.relation is not null
$$;

create function weir_private.function_problem(
  draft weir_private.draft, name text, takes_context boolean, types text[]
) returns text language sql as $$
  select case
    when f.name_sql is null then format(
      'there is no function %s(%s%s)', name, draft.relation::regclass,
      case when takes_context then ', weir.transition_context' end)
    when f.type::text <> all (types) then format(
      '%s returns %s, not %s', name, f.type, array_to_string(types, ' or '))
  end
  from (select) nothing
  left join weir_private.find_function(name, draft.path, draft.relation, takes_context) f on true
  where draft.relation is not null
$$;

create function weir_private.source_problem(draft weir_private.draft, source jsonb, kind text)
returns text language plpgsql as $$
declare
  v_types text[] :=
    (select s.types from weir_private.source_kinds s where s.kind = source_problem.kind);
  v_bare jsonb := case when kind = 'owner' then source - 'prefix' else source end;
  v_type regtype;
begin
  if (select count(*) <> 1 or bool_or(m.key not in ('column', 'function'))
      from weir_private.members(v_bare) m)
     or source @? '$.* ? (@.type() != "string")' then
    return 'must have either "column" or "function", as text, and no unknown key';
  elsif source ? 'function' then
    return weir_private.function_problem(draft, source ->> 'function', false, v_types);
  end if;

  v_type := (select c.type from weir_private.find_column(draft.relation, source ->> 'column') c);
  return coalesce(
    weir_private.column_problem(draft, source ->> 'column', 'column'),
    case when v_type::text <> all (v_types) then format(
      'column %s is %s, not %s', weir_private.quoted(source ->> 'column'), v_type,
      array_to_string(v_types, ' or ')) end);
end
$$;

create function weir_private.leaf_problem(draft weir_private.draft, value jsonb, kind text)
returns text language plpgsql as $$
declare
  v_text text := value #>> '{}';
  v_literal_kind text := (
    select s.literal_kind from weir_private.source_kinds s where s.kind = leaf_problem.kind);
begin
  if v_literal_kind is not null and jsonb_typeof(value) = 'object' then
    return weir_private.source_problem(draft, value, kind);
  end if;
  kind := coalesce(v_literal_kind, kind);

  return case
    when kind = 'boolean' then
      case when jsonb_typeof(value) <> 'boolean' then 'must be true or false' end
    when kind = 'count' then
      case when value::text !~ '^[0-9]{1,18}$' then 'must be a whole number, 0 or more' end
    when kind in ('duration', 'instant') then weir_private.time_problem(v_text, kind)
    when jsonb_typeof(value) <> 'string' then 'must be text'
    when kind = 'name' and length(v_text) not between 1 and 64 then 'must have 1 to 64 characters'
    when kind = 'key' and length(v_text) not between 1 and 250 then 'must have 1 to 250 characters'
    when kind like 'one of %' and v_text <> all (string_to_array(substr(kind, 8), ', ')) then
      'must be ' || kind
    when kind = 'state name' and draft.definition -> 'states' -> v_text is null then
      format('there is no state %s', weir_private.quoted(v_text))
    when kind = 'transition name' and draft.definition -> 'transitions' -> v_text is null then
      format('there is no transition %s', weir_private.quoted(v_text))
    when kind in ('column', 'scope', 'stamp', 'snapshot') then
      weir_private.column_problem(draft, v_text, kind)
    when kind = 'guard' then weir_private.function_problem(draft, v_text, true, '{boolean,text}')
    when kind = 'hook' then weir_private.function_problem(draft, v_text, true, null)
  end;
end
$$;

-- Whether the table, its key and its state column can carry a lifecycle. These run as the
-- installer, whose rights the triggers and the counts will have.

create function weir_private.table_problem(draft weir_private.draft) returns text
language sql stable as $$
  select case
    when c.oid is null then format('there is no table %s', draft.definition ->> 'table')
    when c.relkind not in ('r', 'p') or c.relpersistence = 't' then 'must be an ordinary table'
    when c.relispartition then 'is a partition; name the partitioned table'
    when c.relkind = 'r'
      and exists (select from pg_inherits where c.oid in (inhrelid, inhparent)) then
      'uses inheritance, so its key need not be unique'
    when not (has_schema_privilege(c.relnamespace, 'usage') and has_table_privilege(c.oid, 'select')
              and has_table_privilege(c.oid, 'update')
              and has_table_privilege(c.oid, 'trigger')) then
      format(
        'role %I needs USAGE on its schema, and SELECT, UPDATE and TRIGGER on it', current_user)
    when row_security_active(c.oid) then format(
      'cannot be counted in full: row-level security applies to role %I, which needs BYPASSRLS',
      current_user)
  end
  from (select) nothing left join pg_class c on c.oid = draft.relation
  where draft.definition ? 'table'
$$;

create function weir_private.key_kind(type regtype, category "char") returns text
language sql immutable
return case
  when type in ('smallint'::regtype, 'integer', 'bigint') then 'integer'
  when type = 'uuid'::regtype then 'uuid'
  when category = 'S' then 'text'
end;

create function weir_private.key_problem(draft weir_private.draft) returns text
language plpgsql as $$
declare
  v_key record;
  v_has_nulls boolean;
begin
  select * into v_key from weir_private.find_column(draft.relation, draft.definition ->> 'key');
  if not found then
    return null;
  elsif weir_private.key_kind(v_key.type, v_key.category) is null then
    return format('must be an integer, uuid or text column, not %s', v_key.type);
  elsif not exists (
    select from pg_index i
    where i.indrelid = draft.relation and i.indisunique and i.indisvalid and i.indimmediate
      and i.indnkeyatts = 1 and i.indkey[0] = v_key.number and i.indpred is null
  ) then
    return 'is not unique: it needs a unique constraint of its own that is not deferrable';
  elsif v_key.is_nullable and weir_private.table_problem(draft) is null then
    execute format(
      'select exists (select from %s where %I is null)', draft.relation::regclass, v_key.name)
    into v_has_nulls;
  end if;
  return case when v_has_nulls then 'is null in some rows' end;
end
$$;

create function weir_private.table_problems(draft weir_private.draft)
returns setof weir_private.problem language sql as $$
  select 'table', weir_private.table_problem(draft)
  union all
  select 'key', weir_private.key_problem(draft)
  union all
  select 'column', case
    when c.category <> 'E' and c.type not in ('text'::regtype, 'varchar') then
      format('must be text, varchar or an enum, not %s', c.type)
    when c.name = draft.definition ->> 'key' or not c.is_writable then 'cannot be written'
    else (select format('is governed by lifecycle %s already', weir_private.quoted(l.lifecycle))
          from weir_private.lifecycles l
          where l.attached and l.table_sql = draft.relation::regclass::text
            and l.state_column = c.name and l.lifecycle <> draft.definition ->> 'name')
  end
  from weir_private.find_column(draft.relation, draft.definition ->> 'column') c
  union all
  select 'states.' || s.key, case
    when length(s.key) > c.max_length then format('is longer than the column''s %s', c.max_length)
    when c.category = 'E'
      and s.key not in (select enumlabel from pg_enum where enumtypid = c.type) then
      format('is not a value of enum %s', c.type)
  end
  from weir_private.find_column(draft.relation, draft.definition ->> 'column') c,
       weir_private.members(draft.definition -> 'states') s
  union all
  select 'soft_delete', 'must be a boolean, or a column that is null until the row is deleted'
  from weir_private.find_column(draft.relation, draft.definition ->> 'soft_delete') c
  where c.category <> 'B' and not c.is_nullable
  union all
  select 'table', 'an attached lifecycle keeps its table, key and column; detach it first'
  from weir_private.lifecycles l
  where l.lifecycle = draft.definition ->> 'name' and l.attached
    and (l.table_sql, l.key_column, l.state_column)
        <> (draft.relation::regclass::text, draft.definition ->> 'key',
            draft.definition ->> 'column')
$$;

-- Rules that contradict each other, or that would quietly never apply.

create function weir_private.expiry_problems(definition jsonb) returns setof weir_private.problem
language sql immutable as $$
  select format('states.%s.%s', s.key, p.key), p.message
  from weir_private.members(definition -> 'states') s
  cross join lateral (select definition -> 'transitions' -> (s.value ->> 'expires_via')) t (via)
  cross join lateral (
    select key, 'needs expires_via'
    from unnest('{ttl,grace,warn_before,enqueues_on_warning}'::text[]) key
    where s.value ? key and not s.value ? 'expires_via'
    union all
    select 'enqueues_on_warning', 'needs warn_before'
    where s.value ? 'enqueues_on_warning' and not s.value ? 'warn_before'
    union all
    select 'expires_via', case
      when s.key <> all (weir_private.from_states(definition, via)) or via ->> 'to' = s.key then
        'must lead out of this state'
      when coalesce(via ->> 'run_by', 'user') = 'user' then 'must have run_by system or any'
      when s.value ? 'sealed_after' and not coalesce(via -> 'ignores' ? 'seal', false) then
        'must ignore the seal, since this state has sealed_after'
    end
    where via is not null
  ) p (key, message)
$$;

create function weir_private.quota_problems(definition jsonb) returns setof weir_private.problem
language sql immutable as $$
  select format('states.%s.quotas[%s]', s.key, q.index), case
    when q.value ->> 'checked' = 'on_entry' and s.key = definition ->> 'initial' then
      'on_entry does not count creation, so it cannot limit the initial state'
    when q.value ? 'name'
         and row_number() over (partition by s.key, q.value -> 'name' order by q.index) > 1 then
      'has the name of an earlier quota'
    when (select count(*) <> count(distinct c.value)
      from weir_private.items(q.value -> 'scope') c) then
      'names a scope column twice'
  end
  from weir_private.members(definition -> 'states') s, weir_private.items(s.value -> 'quotas') q
$$;

create function weir_private.transition_problems(definition jsonb)
returns setof weir_private.problem language sql stable as $$
  select format('transitions.%s.%s', t.key, p.key), p.message
  from weir_private.members(definition -> 'transitions') t
  cross join lateral (
    select 'from', 'must name a state' where t.value -> 'from' = '[]'
    union all
    select 'from', format('state %s is terminal', weir_private.quoted(state))
    from unnest(weir_private.from_states(definition, t.value)) state
    where definition -> 'states' -> state -> 'terminal' = 'true'
    union all
    select format('rate_limits[%s]', max(r.index)), 'has the scope and window of an earlier limit'
    from weir_private.items(t.value -> 'rate_limits') r
    where weir_private.time_problem(r.value ->> 'per', 'duration') is null
    group by r.value -> 'scope', (r.value ->> 'per')::interval having count(*) > 1
  ) p (key, message)
$$;

create function weir_private.new_draft(definition jsonb, path text[]) returns weir_private.draft
language plpgsql as $$
begin
  perform weir_private.reject_null('definition') where definition is null;
  path := array(select s from unnest(path) s where not starts_with(s, 'pg_temp'));
  return (jsonb_strip_nulls(weir_private.valid_document('definition', definition, 1048576)), path,
          weir_private.find_table(definition ->> 'table', path))::weir_private.draft;
end
$$;

create function weir_private.problems_of(draft weir_private.draft)
returns setof weir_private.problem language sql as $$
  select * from (
    select * from weir_private.shape_problems(draft, null, draft.definition, 'lifecycle')
    union all select * from weir_private.table_problems(draft)
    union all select * from weir_private.expiry_problems(draft.definition)
    union all select * from weir_private.quota_problems(draft.definition)
    union all select * from weir_private.transition_problems(draft.definition)
  ) p
  where p.message is not null
  order by p.path collate "C"
$$;

-- Raises WR102 with them all, if there are any.
create function weir_private.require_no_problems(problems weir_private.problem[]) returns void
language sql as $$
  select weir_private.fail(
    'WR102', 'invalid_definition',
    'the definition is not valid:' || string_agg(format(E'\n  %s: %s', p.path, p.message), ''),
    jsonb_build_object('problems', jsonb_agg(p)))
  from unnest(problems) p having count(*) > 0
$$;

-- Turns a valid document into the rows of rules.sql. Nothing here writes.

create function weir_private.function_sql(
  draft weir_private.draft, name text, takes_context boolean
) returns text language sql stable as $$
  select name_sql from weir_private.find_function(name, draft.path, draft.relation, takes_context)
$$;

-- A literal, {"column": ...} or {"function": ...} as an expression.
create function weir_private.source_sql(draft weir_private.draft, source jsonb, type text)
returns text language sql stable
return case
  when jsonb_typeof(source) <> 'object' then quote_literal(source #>> '{}')
  when source ? 'column' then 't.' || quote_ident(source ->> 'column')
  else weir_private.function_sql(draft, source ->> 'function', false) || '(t.*)'
end || '::pg_catalog.' || type;

create function weir_private.expiry_sql(draft weir_private.draft, ttl jsonb) returns text
language sql stable as $$
  select case source.type
    when 'interval'::regtype then
      format('weir_private.add_utc(($2).at, %s)', weir_private.source_sql(draft, ttl, 'interval'))
    else weir_private.source_sql(draft, ttl, 'timestamptz')
  end
  from (
    select type from weir_private.find_column(draft.relation, ttl ->> 'column')
    union all
    select type
    from weir_private.find_function(ttl ->> 'function', draft.path, draft.relation, false)
  ) source
$$;

-- A boolean guard allows only with true.
create function weir_private.guard_sql(draft weir_private.draft, name text) returns text
language sql stable as $$
  select format(
    'pg_catalog.jsonb_build_object(''guard'', %L, ''code'', %s)', name,
    format(case f.type when 'text'::regtype then '%s(t.*, $2)'
                       else 'case when %s(t.*, $2) then null else ''guard_failed'' end' end,
                       f.name_sql))
  from weir_private.find_function(name, draft.path, draft.relation, true) f
$$;

create function weir_private.compile_lifecycle(draft weir_private.draft)
returns weir_private.lifecycles language sql as $$
  select d ->> 'name', old.number, coalesce(old.revision, 0) + 1, d, true,
         coalesce(old.first_attached_at, now), now,
         concat_ws(', ', weir_private.column_list(draft.path, ''), 'pg_temp'),
         n.nspname, c.relname, format('%I.%I', n.nspname, c.relname),
         key.name, kind,
         case kind when 'integer' then '::pg_catalog.int8'
                   else concat('::', key.type_sql, ' collate ' || key.collation_sql) end,
         key.equals, state.name, state.type_sql, d ->> 'initial',
         (select format('t.%I is %s', name, case category when 'B' then 'true' else 'not null' end)
          from weir_private.find_column(draft.relation, d ->> 'soft_delete')),
         weir_private.source_sql(draft, d -> 'entered_at', 'timestamptz'),
         coalesce(d ->> 'direct_writes' = 'log', false),
         weir_private.texts(d -> 'enqueues_on_failure')
  from (select draft.definition, weir_private.now()) given (d, now)
  join pg_class c on c.oid = draft.relation
  join pg_namespace n on n.oid = c.relnamespace
  cross join weir_private.find_column(draft.relation, d ->> 'key') key
  cross join weir_private.find_column(draft.relation, d ->> 'column') state
  cross join weir_private.key_kind(key.type, key.category) kind
  left join weir_private.lifecycles old on old.lifecycle = d ->> 'name'
$$;

-- A quota without a name is called after its state and scope: "active per user_id".
create function weir_private.compile_quotas(draft weir_private.draft, state text)
returns weir_private.quota[] language sql stable as $$
  select array_agg(quota order by (quota).counter, index)
  from weir_private.items(draft.definition -> 'states' -> state -> 'quotas') q,
       weir_private.texts(q.value -> 'scope') scope,
       lateral (select (
         draft.definition ->> 'name', state,
         coalesce(q.value ->> 'name', concat(state, ' per ' || array_to_string(scope, ', '))),
         hashtextextended(jsonb_build_array(
           draft.definition -> 'name', state, scope, draft.definition -> 'soft_delete')::text, 0),
         scope,
         case when jsonb_typeof(q.value -> 'max') = 'number' then (q.value -> 'max')::bigint end,
         case when jsonb_typeof(q.value -> 'max') = 'object' then
           weir_private.source_sql(draft, q.value -> 'max', 'int8') end,
         q.value ->> 'checked' is distinct from 'on_entry')::weir_private.quota) compiled (quota)
$$;

-- By default a row may be inserted in any state that no transition charges for entering.
create function weir_private.is_insertable(definition jsonb, state text) returns boolean
language sql immutable as $$
  select coalesce(
    definition -> 'insert_states' ? state,
    state = definition ->> 'initial' or not exists (
      select from weir_private.members(definition -> 'transitions') t
      where t.value ? 'costs' and t.value ->> 'to' = state
        and weir_private.from_states(definition, t.value) <> array[state]))
$$;

create function weir_private.compile_states(draft weir_private.draft, revision integer)
returns setof weir_private.states language sql stable as $$
  select draft.definition ->> 'name', state, revision, coalesce((s -> 'terminal')::boolean, false),
         weir_private.is_insertable(draft.definition, state),
         (s ->> 'min_dwell')::interval, (s ->> 'sealed_after')::interval,
         case when jsonb_typeof(s -> 'ttl') = 'string' then (s ->> 'ttl')::interval end,
         weir_private.expiry_sql(draft, s -> 'ttl'),
         coalesce((s ->> 'grace')::interval, '0'),
         weir_private.texts(s -> 'warn_before')::interval[],
         s ->> 'expires_via', weir_private.texts(s -> 'enqueues_on_warning'),
         weir_private.texts(s -> 'stamps'),
         weir_private.function_sql(draft, s ->> 'on_enter', true),
         weir_private.function_sql(draft, s ->> 'on_exit', true),
         weir_private.compile_quotas(draft, state)
  from weir_private.members(draft.definition -> 'states') m (state, s)
$$;

create function weir_private.compile_transitions(draft weir_private.draft, revision integer)
returns setof weir_private.transitions language sql stable as $$
  select draft.definition ->> 'name', transition, revision,
         sources.have_checks or t ?| array[
           'requires_actor', 'requires_reason', 'not_before', 'not_after', 'cooldown',
           'max_occurrences', 'guards'],
         has_hooks or t ?| '{snapshots,enqueues}' or target ?| '{stamps,ttl}',
         has_hooks, from_states, t ->> 'to', coalesce(t ->> 'run_by', 'user'),
         weir_private.compile_quotas(draft, t ->> 'to'),
         coalesce(weir_private.texts(t -> 'ignores'), '{}'),
         coalesce((t -> 'requires_actor')::boolean, false),
         coalesce((t -> 'requires_reason')::boolean, false),
         coalesce((t -> 'irreversible')::boolean, false),
         weir_private.source_sql(draft, t -> 'not_before', 'timestamptz'),
         weir_private.source_sql(draft, t -> 'not_after', 'timestamptz'),
         (t ->> 'cooldown')::interval, (t -> 'max_occurrences')::bigint,
         (select array_agg(weir_private.guard_sql(draft, g.value #>> '{}') order by g.index)
          from weir_private.items(t -> 'guards') g),
         (select array_agg(r) from jsonb_populate_recordset(
            null::weir_private.transition_rate, t -> 'rate_limits') r),
         weir_private.source_sql(draft, t #> '{costs,amount}', 'int8'),
         format('pg_catalog.textcat(%L, %s)', coalesce(t #>> '{costs,owner,prefix}', ''),
                weir_private.source_sql(draft, t #> '{costs,owner}', 'text')),
         coalesce(t #>> '{costs,bucket}', 'default'),
         weir_private.function_sql(draft, t ->> 'handler', true),
         weir_private.function_sql(draft, t ->> 'compensation', true),
         weir_private.texts(t -> 'snapshots'), (t ->> 'rollback_within')::interval,
         weir_private.texts(t -> 'enqueues')
  from weir_private.members(draft.definition -> 'transitions') m (transition, t),
       weir_private.from_states(draft.definition, t) from_states,
       lateral (select draft.definition -> 'states' -> (t ->> 'to')) target (target),
       lateral (
         select coalesce(bool_or(s.value ?| '{min_dwell,sealed_after}'), false),
                coalesce(bool_or(s.value ? 'on_exit'), false)
         from weir_private.members(draft.definition -> 'states') s where s.key = any (from_states)
       ) sources (have_checks, have_hooks),
       lateral (select sources.have_hooks or t ? 'handler' or target ? 'on_enter') h (has_hooks)
$$;

-- What is allowed, but probably not meant. These read the table, so defining does not run them.

-- Rows by state, for these states or for all the others. Reads the whole table.
create function weir_private.count_by_state(
  lifecycle weir_private.lifecycles, states text[], among boolean
) returns table (state text, row_count bigint) language plpgsql set row_security = off as $$
begin
  return query execute format(
    'select %1$s collate "default", count(*) from %2$s t where (%1$s = any ($1)) = $2 '
    'group by 1 order by 2 desc, 1 limit 100', weir_private.state_sql(lifecycle),
    lifecycle.table_sql)
  using states, among;
end
$$;

create function weir_private.unreachable_states(definition jsonb) returns setof text
language sql immutable as $$
  with recursive reached (state) as (
    select unnest(weir_private.texts(definition -> 'insert_states') || (definition ->> 'initial'))
    union
    select t.value ->> 'to' from reached, weir_private.members(definition -> 'transitions') t
    where reached.state = any (weir_private.from_states(definition, t.value))
  )
  select key from weir_private.members(definition -> 'states') except select state from reached
$$;

-- The statement that makes the quota's count quick; null if an index for it is there.
create function weir_private.missing_index(
  lifecycle weir_private.lifecycles, quota weir_private.quota
) returns text language sql stable as $$
  select format(
    'create index %son %s (%s) where %s', case c.relkind when 'r' then 'concurrently ' end,
    lifecycle.table_sql, weir_private.column_list(wanted, ''),
    format('%I = %L', lifecycle.state_column, quota.state)
      || case when weir_private.state_is(lifecycle, quota.state) like '(%' then
           format(' or %I is null', lifecycle.state_column) else '' end)
  from pg_class c, coalesce(quota.scope, array[lifecycle.state_column]) wanted
  where c.oid = to_regclass(lifecycle.table_sql) and not exists (
    select from pg_index i, pg_get_expr(i.indpred, i.indrelid) predicate
    where i.indrelid = c.oid and i.indisvalid
      and coalesce(strpos(predicate, quote_literal(quota.state)) > 0, true)
      and ((quota.scope is null and predicate is not null) or wanted <@ array(
        select a.attname::text
        from unnest(i.indkey) with ordinality k (number, place)
        join pg_attribute a on a.attrelid = c.oid and a.attnum = k.number
        where k.place <= cardinality(wanted) + (i.indkey[0] = (
          select attnum from pg_attribute
          where attrelid = c.oid and attname = lifecycle.state_column
        ))::integer)))
$$;

-- The room that a rate limit's key leaves for an actor, or for a subject of unknown length.
create function weir_private.room_in_rate_key(
  lifecycle weir_private.lifecycles, transition text, scope text
) returns integer language sql stable
return 250 - length(weir_private.rate_key(
  (lifecycle).lifecycle, transition, scope, '',
  repeat('0', case (lifecycle).key_kind when 'integer' then 20 when 'uuid' then 36 else 0 end)));

create function weir_private.warnings_of(draft weir_private.draft)
returns setof weir_private.problem language sql as $$
  select w.* from weir_private.compile_lifecycle(draft) l, lateral (
    select 'states.' || state, 'cannot be reached from the initial state'
    from weir_private.unreachable_states(draft.definition) state
    union all
    select 'column', format('%s row(s) have the undeclared value %s, and cannot move',
                            row_count, weir_private.quoted(state))
    from weir_private.count_by_state(
      l, array(select jsonb_object_keys(draft.definition -> 'states')), among => false)
    union all
    select distinct format('states.%s.quotas', s.state), 'has no index to count by; run: ' || fix
    from weir_private.compile_states(draft, 0) s, generate_subscripts(s.quotas, 1) place,
         weir_private.missing_index(l, s.quotas[place]) fix
    where fix is not null
    union all
    select format('transitions.%s.rate_limits', t.transition), format(
      'the key for scope %s may not fit: it has room for %s characters of actor and subject',
      r.scope, greatest(room, 0))
    from weir_private.compile_transitions(draft, 0) t, unnest(t.rate_limits) r,
         weir_private.room_in_rate_key(l, t.transition, r.scope) room
    where room < case when r.scope <> 'subject' then 100 else 0 end
                 + case when r.scope <> 'actor' and l.key_kind = 'text' then 150 else 0 end
  ) w
$$;

-- States that the new definition drops, though rows are in them.
create function weir_private.dropped_states(lifecycle weir_private.lifecycles)
returns setof weir_private.problem language sql as $$
  select 'states.' || used.state, format('cannot be dropped: %s row(s) are in it', used.row_count)
  from (
    select array_agg(state)
    from (select definition from weir_private.lifecycles l where l.lifecycle = ($1).lifecycle) old,
         jsonb_object_keys(old.definition -> 'states') state
    where not lifecycle.definition -> 'states' ? state
    having count(*) > 0
  ) dropped (states), weir_private.count_by_state(lifecycle, dropped.states, among => true) used
$$;

create type weir.definition_finding as (
  severity text,
  path text,
  message text
);

comment on type weir.definition_finding is '`severity` is error or warning.';

create function weir_private.validate(definition jsonb, path text[])
returns setof weir.definition_finding
language plpgsql security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' set datestyle = 'ISO, YMD' set jit = off as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(definition, path);
begin
  return query select 'error', p.* from weir_private.problems_of(v_draft) p;
  if not found then
    return query
    select 'error', p.* from weir_private.dropped_states(weir_private.compile_lifecycle(v_draft)) p
    union all
    select 'warning', p.* from weir_private.warnings_of(v_draft) p;
  end if;
end
$$;

create function weir.validate_lifecycle(definition jsonb) returns setof weir.definition_finding
language sql
return weir_private.validate(definition, current_schemas(false));

comment on function weir.validate_lifecycle is
'The errors that weir.define_lifecycle would raise, or if there are none, warnings: unreachable
states, undeclared values in the table, missing quota indexes, and rate keys that may not fit.';

create type weir.definition_result as (
  lifecycle text,
  revision integer,
  changed boolean
);

comment on type weir.definition_result is '`changed` is false if all was in place already.';

-- All lifecycles share the generated accessors, so they and their grants change one at a time.
create function weir_private.lock_definitions() returns void
language sql as $$ update weir_private.settings set only_row = true $$;

-- Waits out every transaction that has written or locked a row under the old rules. Later writers
-- queue behind this lock, so unless the caller has a lock_timeout, it gives up after five seconds.
create function weir_private.lock_table(table_sql text) returns void
language plpgsql as $$
declare
  v_timeout text := current_setting('lock_timeout');
begin
  if to_regclass(table_sql) is not null then
    perform set_config('lock_timeout', case v_timeout when '0' then '5s' else v_timeout end, true);
    execute format('lock table %s in exclusive mode', table_sql);
    perform set_config('lock_timeout', v_timeout, true);
  end if;
end
$$;

create function weir_private.clear_rules(lifecycle text) returns void
language sql as $$
  delete from weir_private.states s where s.lifecycle = clear_rules.lifecycle;
  delete from weir_private.transitions t where t.lifecycle = clear_rules.lifecycle;
  delete from weir_private.accessor_branches b where b.lifecycle = clear_rules.lifecycle;
$$;

create function weir_private.generate(lifecycle weir_private.lifecycles) returns void
language plpgsql as $$
begin
  insert into weir_private.accessor_branches
  select lifecycle.lifecycle, weir_private.lock_branch(lifecycle),
         weir_private.write_branch(lifecycle),
         string_agg(distinct weir_private.scope_branch(lifecycle, q.quota), ''),
         string_agg(distinct weir_private.count_branch(lifecycle, q.quota), '')
  from weir_private.quotas_of(lifecycle.lifecycle) q;
  perform weir_private.generate_accessors(), weir_private.generate_triggers(lifecycle);
end
$$;

create function weir_private.store_rules(draft weir_private.draft, new weir_private.lifecycles)
returns weir_private.lifecycles language plpgsql as $$
begin
  perform weir_private.clear_rules(new.lifecycle);
  delete from weir_private.lifecycles l where l.lifecycle = new.lifecycle;
  new.number := coalesce(new.number, nextval('weir_private.lifecycles_number_seq'));
  insert into weir_private.lifecycles overriding system value values (new.*);
  insert into weir_private.states select * from weir_private.compile_states(draft, new.revision);
  insert into weir_private.transitions
  select * from weir_private.compile_transitions(draft, new.revision);
  return new;
end
$$;

create function weir_private.define(definition jsonb, path text[]) returns weir.definition_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' set datestyle = 'ISO, YMD' set jit = off as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(definition, path);
  v_old weir_private.lifecycles;
  v_new weir_private.lifecycles;
begin
  perform weir_private.lock_definitions();
  perform weir_private.require_no_problems(
    array(select p from weir_private.problems_of(v_draft) p));
  v_new := weir_private.compile_lifecycle(v_draft);

  select * into v_old from weir_private.lifecycles l where l.lifecycle = v_new.lifecycle;
  if v_old.attached and v_old.definition = v_new.definition
     and not exists (select from weir_private.idle_triggers(v_old)) then
    return (v_old.lifecycle, v_old.revision, false)::weir.definition_result;
  end if;

  perform weir_private.lock_table(v_new.table_sql);
  if not v_new.definition -> 'states'
    ?& array(select jsonb_object_keys(v_old.definition -> 'states')) then
    perform weir_private.require_read_committed('dropping a state');
    perform weir_private.require_no_problems(
      array(select p from weir_private.dropped_states(v_new) p));
  end if;
  perform weir_private.generate(weir_private.store_rules(v_draft, v_new));
  return (v_new.lifecycle, v_new.revision, true)::weir.definition_result;
end
$$;

create function weir.define_lifecycle(definition jsonb) returns weir.definition_result
language sql
return weir_private.define(definition, current_schemas(false));

comment on function weir.define_lifecycle is
'Validates a definition, and attaches it to its table or replaces the one there. Raises WR102 with
every problem. Counters and history are kept. It locks the table against writes, briefly, and reads
it only if a state is dropped.';

create function weir.detach_lifecycle(lifecycle text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_lifecycle weir_private.lifecycles;
begin
  perform weir_private.lock_definitions();
  v_lifecycle := weir_private.find_lifecycle(lifecycle);
  perform weir_private.lock_table(v_lifecycle.table_sql) where v_lifecycle.attached;
  perform weir_private.drop_triggers(v_lifecycle, keeping => '{}');
  perform weir_private.clear_rules(v_lifecycle.lifecycle);
  perform weir_private.generate_accessors();
  update weir_private.lifecycles l set attached = false where l.lifecycle = v_lifecycle.lifecycle;
end
$$;

comment on function weir.detach_lifecycle is
'Takes the triggers off the table, so that it can be altered. Records, schedules and history stay
for when the lifecycle is defined again.';

create function weir.drop_lifecycle(lifecycle text) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir.detach_lifecycle(lifecycle);
  delete from weir_private.records where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.schedules where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.transition_requests where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.lifecycles where lifecycle = drop_lifecycle.lifecycle;
$$;

comment on function weir.drop_lifecycle is
'Detaches a lifecycle and deletes its records and schedules. Its history stays until it is pruned.';

create type weir.adoption_result as (
  last_subject text,
  seen bigint,
  adopted bigint
);

comment on type weir.adoption_result is
'`last_subject` is null once the end of the table is reached.';

-- Returns whether there was anything to do. A row that someone else has locked is waited for.
create function weir_private.adopt_row(lifecycle text, subject text) returns boolean
language plpgsql as $$
declare
  v_call weir_private.call :=
    weir_private.lock_subject(weir_private.new_call(lifecycle, subject, true));
  v_record weir_private.records;
begin
  if v_call.state is null then
    return false;
  end if;
  v_record := weir_private.read_record(lifecycle, subject, v_call.state);
  if v_record.first_history_id is not null then
    return weir_private.start_stay(v_record);
  end if;
  perform weir_private.adopt(v_record);
  return true;
end
$$;

create function weir.adopt_subjects(
  lifecycle text, after_subject text default null, batch_size integer default 1000
) returns weir.adoption_result
language plpgsql security definer set search_path = pg_catalog, pg_temp set row_security = off
set plan_cache_mode = force_generic_plan set enable_seqscan = off set jit = off as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle);
  v_size bigint := weir_private.valid_number('batch_size', coalesce(batch_size, 1000), 1, 10000);
  v_subject text collate "C";
  v_state text collate "C";
  v_result weir.adoption_result := (null, 0, 0)::weir.adoption_result;
begin
  for v_subject, v_state in execute format(
    'select t.%1$I::text, %2$s from %3$s t '
    'where %4$s order by t.%1$I limit $2',
    v_lifecycle.key_column, weir_private.state_sql(v_lifecycle), v_lifecycle.table_sql,
    case when after_subject is null then 'true' else format(
      't.%I %s $1%s', v_lifecycle.key_column, replace(v_lifecycle.key_equals, '.=)', '.>)'),
      v_lifecycle.key_cast) end
  ) using after_subject, v_size loop
    v_result.last_subject := v_subject;
    v_result.seen := v_result.seen + 1;
    -- Rows that are in order already are not even locked.
    continue when exists (
      select from weir_private.records r
      left join weir_private.states s on s.lifecycle = r.lifecycle and s.state = r.state
      where r.lifecycle = v_lifecycle.lifecycle and r.subject = v_subject
        and r.state = v_state and (r.expires_at is not null or s.expires_via is null));
    v_result.adopted := v_result.adopted
      + weir_private.adopt_row(v_lifecycle.lifecycle, v_subject)::integer;
  end loop;

  if v_result.seen < v_size then
    v_result.last_subject := null;
  end if;
  return v_result;
end
$$;

comment on function weir.adopt_subjects is
'Gives one batch of rows, in key order, the records and expiries that they lack. Pass `last_subject`
back for the next batch, in a new transaction.';

create function weir_private.usage_of(lifecycle text)
returns table (state text, quota text, scope jsonb, used bigint, max bigint)
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select q.state, q.name, u.scope, u.used, u.max
  from weir_private.lifecycles l
  join weir_private.states s on s.lifecycle = l.lifecycle
  cross join unnest(s.quotas) q
  cross join jsonb_to_recordset(weir_private.ask(l, format(
    'select pg_catalog.jsonb_agg(u) from (select '
    '(select pg_catalog.to_jsonb(c) from (select %1$s) c) as scope, '
    'pg_catalog.count(*) as used, pg_catalog.min(%2$s) as max '
    'from %3$s t where %4$s group by (%1$s)) u',
    weir_private.column_list(q.scope), coalesce(q.max_sql, q.max::text), l.table_sql,
    weir_private.is_counted(l, q.state)), ''::text)) u (scope jsonb, used bigint, max bigint)
  where l.lifecycle = usage_of.lifecycle
$$;

create view weir.quota_usage with (security_barrier) as
select l.lifecycle, u.state, u.quota, u.scope, u.used, u.max
from (
  select r.lifecycle from weir_private.readable_lifecycles as r
  where r.sees_every_row
) as l, weir_private.usage_of(l.lifecycle) as u;

comment on view weir.quota_usage is
'Each quota''s scopes, with their counts and limits. It reads whole tables, and shows only those
whose every row the role may see.';


-- One batch of the first kind of upkeep that has anything due.
create function weir_private.tidy_up() returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
begin
  return weir_private.sweep_credits(v_now)
    or weir_private.sweep_jobs(v_now) > 0
    or weir_private.sweep_rate_buckets(v_now) > 0
    or weir_private.sweep_leases(v_now) > 0
    or weir_private.sweep_breakers(v_now) > 0;
end
$$;

create function weir.sweep_step() returns boolean
language sql
return case
  when weir_private.settle_schedule(
    weir_private.attempt_schedule(weir_private.claim_schedule(current_user))
  ) then true
  else weir_private.tidy_up()
end;

comment on function weir.sweep_step is
'Runs one due schedule, or else one batch of upkeep: expired grants, lapsed claims and limits, and
old finished jobs. Returns false if nothing was due. Give each step a transaction of its own. Any
number of sweepers can run at once.';

-- A procedure that commits can be neither a definer nor have a SET clause.
create procedure weir.sweep()
language plpgsql as $$
begin
  while weir.sweep_step() loop
    commit;
  end loop;
end
$$;

comment on procedure weir.sweep is
'Calls weir.sweep_step until nothing is due, committing each step. CALL it outside a transaction.';

create view weir_private.levels (level, rank, marker) as
values
  ('read', 1, 'weir_private.level_read()'),
  ('use', 2, 'weir_private.level_use()'),
  ('manage', 3, 'weir_private.level_manage()');

-- The public functions and views that each level adds; a try_ form goes with its plain one.
-- Whatever is not named here is for the installing role alone.
create view weir_private.public_access as
select unnest(added.names) as name, levels.level, levels.rank
from (values
  ('read', array[
    'check_health', 'schema_version', 'settings',
    'check_deduction', 'credit_available', 'credit_balance', 'credit_buckets', 'credit_entries',
    'credit_grants', 'credit_holds', 'credit_settings', 'credit_statement', 'credit_total',
    'money_balance', 'money_buckets', 'verify_credits',
    'breakers', 'check_breaker', 'check_rate_limit', 'leases', 'rate_limits',
    'jobs', 'queues',
    'check_rollback', 'check_transition', 'freezes', 'lifecycle_edges', 'lifecycle_history',
    'lifecycles', 'list_transitions', 'quota_usage', 'schedules', 'subject_history',
    'subject_status'
  ]),
  ('use', array[
    'capture_hold', 'deduct_credits', 'deduct_money', 'extend_hold', 'hold_credits', 'release_hold',
    'acquire_lease', 'record_failure', 'release_lease', 'renew_lease', 'spend_rate_limit',
    'spend_rate_limits',
    'enqueue_job', 'enqueue_jobs',
    'apply_transition', 'prepare_transition', 'rollback_transition', 'spend_transition_hits'
  ]),
  ('manage', array[
    'add_credits', 'add_money', 'modify_credits', 'modify_credits_batch', 'modify_money',
    'refund_credits', 'revoke_grant', 'set_credits', 'set_money', 'transfer_credits',
    'break_lease', 'reset_breaker', 'reset_rate_limit',
    'cancel_job', 'claim_jobs', 'delete_job', 'finish_jobs', 'label_jobs', 'pause_queue',
    'renew_jobs', 'resume_queue', 'retry_job', 'seconds_to_next_job', 'unlabelled_jobs',
    'cancel_schedule', 'freeze_subject', 'schedule_transition', 'set_expiry', 'unfreeze_subject',
    'sweep', 'sweep_step'
  ])
) as added (level, names)
inner join weir_private.levels on added.level = levels.level;

-- Every grant on anything of ours, other than its owner's. Grantee 0 is PUBLIC.
create view weir_private.granted as
with schemas as (
  select oid, nspname, nspowner, nspacl from pg_namespace
  where nspname in ('weir', 'weir_private')
),

objects (object, owner, acl) as (
  select 'schema ' || nspname, nspowner, nspacl from schemas
  union all
  select 'table ' || c.oid::regclass, c.relowner, c.relacl
  from pg_class as c inner join schemas as s on c.relnamespace = s.oid
  union all
  select
    'routine ' || p.oid::regprocedure, p.proowner, coalesce(p.proacl, acldefault('f', p.proowner))
  from pg_proc as p inner join schemas as s on p.pronamespace = s.oid
)

select distinct objects.object, item.grantee
from objects, aclexplode(objects.acl) as item
where item.grantee <> objects.owner;

create view weir.access_levels as
select distinct on (item.grantee) pg_get_userbyid(item.grantee)::text as role, levels.level
from weir_private.levels
inner join pg_proc as marker on marker.proname = 'level_' || levels.level
cross join aclexplode(marker.proacl) as item
where marker.pronamespace = 'weir_private'::regnamespace
  and item.grantee not in (0, marker.proowner)
order by item.grantee asc, levels.rank desc;

comment on view weir.access_levels is 'The roles that weir.grant_access has given a level.';

create function weir_private.revoke_all_access() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_grant record;
begin
  for v_grant in select * from weir_private.granted loop
    execute format(
      'revoke all on %s from %s cascade', v_grant.object,
      case v_grant.grantee when 0 then 'public' else v_grant.grantee::regrole::text end);
  end loop;
end
$$;

-- A level's public functions and views, and the private functions that these call with the caller's
-- rights. Such calls are bound when the function or view is created, so the role needs EXECUTE on
-- them but no USAGE on weir_private: it can run them only as we composed them, and never name one.
create function weir_private.privileges_of(level text) returns setof text
language sql stable as $$
  with recursive names as (
    select a.name from weir_private.public_access a, weir_private.levels l
    where l.level = privileges_of.level and a.rank <= l.rank
  ), views as (
    select c.oid from pg_class c join names on names.name = c.relname
    where c.relnamespace = 'weir'::regnamespace and c.relkind = 'v'
  ), reached (catalog, oid) as (
    select 'pg_class'::regclass::oid, oid from views
    union
    select p.tableoid, p.oid from pg_proc p join names on p.proname in (name, 'try_' || name)
    where p.pronamespace = 'weir'::regnamespace
    union
    select d.refclassid, d.refobjid
    from reached, lateral (
      select tableoid, oid from pg_rewrite
      where reached.catalog = 'pg_class'::regclass and ev_class = reached.oid
      union all
      select tableoid, oid from pg_proc
      where reached.catalog = 'pg_proc'::regclass and oid = reached.oid and not prosecdef
    ) body (catalog, oid)
    join pg_depend d on d.classid = body.catalog and d.objid = body.oid
  )
  values ('usage on schema weir')
  union all
  select 'execute on routine ' || l.marker from weir_private.levels l
  where l.rank <= (select rank from weir_private.levels where levels.level = privileges_of.level)
  union all
  select 'select on ' || oid::regclass from views
  union all
  select 'execute on routine ' || oid::regprocedure from reached
  where catalog = 'pg_proc'::regclass
$$;

-- Makes the grants match `levels`, an object of role names, and nothing more. Every migration after
-- the first ends with weir_private.reset_access(), so levels cover new functions.
create function weir_private.reset_access(levels jsonb default '{}') returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_grant record;
begin
  perform weir_private.lock_definitions();
  select coalesce(jsonb_object_agg(role, level), '{}') || levels into levels
  from weir.access_levels;
  perform weir_private.revoke_all_access();
  for v_grant in
    select l.key as role, privilege
    from jsonb_each_text(jsonb_strip_nulls(levels)) l, weir_private.privileges_of(l.value) privilege
  loop
    execute format('grant %s to %I', v_grant.privilege, v_grant.role);
  end loop;
end
$$;

-- Roles that hold the rights of `role` and can name private functions too, as members of
-- pg_read_all_data can. They could call the steps of a transition with forged arguments.
create function weir_private.roles_that_could_forge(role text) returns setof name
language sql stable as $$
  select r.rolname
  from pg_roles r, pg_namespace n
  where n.nspname = 'weir_private'
    and pg_has_role(r.oid, role::name, 'usage')
    and has_schema_privilege(r.oid, n.oid, 'usage')
    and not pg_has_role(r.oid, n.nspowner, 'member')
$$;

create function weir_private.valid_role(role text) returns text
language plpgsql as $$
begin
  if not exists (select from pg_roles where rolname = weir_private.valid_name('role', role)) then
    perform weir_private.bad_argument(
      'unknown_role', format('role %s does not exist', weir_private.quoted(role)));
  end if;
  return role;
end
$$;

create function weir.grant_access(role text, level text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_unsafe text;
begin
  if level is null or level not in (select l.level from weir_private.levels l) then
    perform weir_private.bad_argument(
      'unknown_level',
      format('level must be read, use or manage, not %s', weir_private.quoted(level)));
  end if;
  perform weir_private.reset_access(jsonb_build_object(weir_private.valid_role(role), level));

  v_unsafe := (select min(unsafe) from weir_private.roles_that_could_forge(role) unsafe);
  if v_unsafe is not null then
    perform weir_private.bad_argument(
      'unsafe_role',
      format('role %s can reach schema weir_private, as members of pg_read_all_data and '
             'pg_write_all_data can, so a level would let it forge records',
             weir_private.quoted(v_unsafe)),
      jsonb_build_object('role', v_unsafe));
  end if;
end
$$;

comment on function weir.grant_access is
'Sets a role''s level to read, use or manage; each includes the one before. Levels survive upgrades.
Any other grant on pgweir''s objects is removed.';

create function weir.reset_access() returns void
language sql as $$ select weir_private.reset_access() $$;

comment on function weir.reset_access is
'Makes the grants on pgweir''s objects match the roles'' levels, and removes all others. Run it
after a restore with --no-acl, which leaves every function executable by PUBLIC.';

create function weir.revoke_access(role text) returns void
language sql set search_path = pg_catalog, pg_temp as $$
  select weir_private.reset_access(jsonb_build_object(weir_private.valid_role(role), null))
$$;

comment on function weir.revoke_access is 'Takes a role''s level away.';

-- What `pgweir doctor` reports. Each check returns nothing when all is well.

create type weir.health_finding as (
  topic text,
  severity text,
  message text
);

comment on type weir.health_finding is
'`severity` is problem if a limit may not hold or work is not getting done, and else warning.';

create function weir_private.sweep_findings(overdue timestamptz) returns setof weir.health_finding
language sql as $$
  select 'sweep', 'problem', format(
    'stalled: %s schedule(s) of lifecycle %s are overdue, the oldest since %s',
    count(*), lifecycle, weir_private.utc_text(min(due_at)))
  from weir_private.schedules join weir_private.lifecycles using (lifecycle)
  where due_at < overdue and due_at < 'infinity' and attached group by lifecycle
  union all
  select 'sweep', 'warning', 'stalled: expired grants, lapsed limits or old jobs wait for it'
  where exists (select from weir_private.rate_buckets where sweep_at < overdue)
     or exists (select from weir_private.lease_keys where sweep_at < overdue)
     or exists (select from weir_private.breakers where sweep_at < overdue)
     or exists (select from weir_private.expired_grants(overdue))
     or exists (select from weir_private.old_jobs(overdue))
  union all
  select 'sweep', 'warning',
         format(
           '%s schedule(s) of lifecycle %s have failed; see weir.schedules', count(*), lifecycle)
  from weir_private.schedules where status = 'failed' group by lifecycle
$$;

-- A backlog that workers are getting through is not a stall.
create function weir_private.queue_findings(overdue timestamptz) returns setof weir.health_finding
language sql as $$
  select 'queue', 'problem', format(
    'stalled: no worker has taken %s job(s) named %s in queue %s, the oldest due since %s',
    count(*) filter (where is_overdue), job, queue,
    weir_private.utc_text(min(run_at) filter (where is_overdue)))
  from weir.jobs,
       lateral (select (status = 'pending' and greatest(run_at, created_at) < overdue)
                       or claimed_until < overdue) due (is_overdue)
  where queue not in (select p.queue from weir_private.paused_queues p)
  group by queue, job
  having bool_or(is_overdue) and coalesce(max(coalesce(claimed_until, finished_at)) < overdue, true)
  union all
  select 'queue', 'warning', format('queue %s is paused', queue) from weir_private.paused_queues
  union all
  select 'queue', 'warning', format('%s job(s) named %s are buried', count(*), job)
  from weir_private.jobs where phase = 'buried' group by job
$$;

create function weir_private.trigger_findings() returns setof weir.health_finding
language sql as $$
  select 'triggers', 'problem',
         format('the table of lifecycle %s, %s, is gone or renamed', lifecycle, table_sql)
  from weir_private.lifecycles where attached and to_regclass(table_sql) is null
  union all
  select 'triggers',
         case when t.is_missing and t.relation <> to_regclass(l.table_sql) then 'warning'
              else 'problem' end,
         format('trigger %s on %s is %s; define lifecycle %s again', t.name, t.relation,
                case when t.is_missing then 'missing' else 'disabled' end, l.lifecycle)
  from weir_private.lifecycles l, weir_private.idle_triggers(l) t where l.attached
  union all
  select 'triggers', 'warning', format('lifecycle %s is detached', lifecycle)
  from weir_private.lifecycles where not attached
  union all
  select 'triggers', 'problem', format('trigger %s on %s is disabled', tgname, tgrelid::regclass)
  from pg_trigger
  where tgfoid = 'weir_private.refuse_rewrite'::regproc and tgenabled not in ('O', 'A')
$$;

create function weir_private.index_findings() returns setof weir.health_finding
language sql as $$
  select distinct 'indexes', 'warning',
         format('a quota of lifecycle %s has no index to count by; run: %s', l.lifecycle, fix)
  from weir_private.lifecycles l, weir_private.quotas_of(l.lifecycle) q,
       weir_private.missing_index(l, q.quota) fix
  where fix is not null
$$;

create function weir_private.grant_findings() returns setof weir.health_finding
language sql as $$
  select 'grants', 'problem', format(
    'PUBLIC has rights on %s object(s), such as %s; weir.reset_access() removes them',
    count(*), min(object))
  from weir_private.granted where grantee = 0 having count(*) > 0
  union all
  select distinct 'grants', 'problem',
         format(
           'role %s has a level and can reach schema weir_private, so it could forge records', r)
  from weir.access_levels a, weir_private.roles_that_could_forge(a.role) r
$$;

-- Without the text of queries, which the caller may have no right to.
create function weir_private.lock_findings() returns setof weir.health_finding
language sql as $$
  select 'locks', 'warning', format(
    'process %s (%s) is blocked by process %s (%s)',
    waiter.pid, waiter.usename, blocker_pid, concat_ws(', ', blocker.usename, blocker.state))
  from pg_stat_activity waiter
  cross join unnest(pg_blocking_pids(waiter.pid)) blocker_pid
  left join pg_stat_activity blocker on blocker.pid = blocker_pid
  where waiter.datname = current_database()
$$;

create function weir.check_health(patience interval default '5 minutes')
returns setof weir.health_finding
language sql security definer set search_path = pg_catalog, pg_temp set jit = off as $$
  select f.*
  from weir_private.add_utc(
         weir_private.now(), -weir_private.valid_duration('patience', patience)) overdue,
       lateral (
         select * from weir_private.sweep_findings(overdue)
         union all select * from weir_private.queue_findings(overdue)
         union all select * from weir_private.trigger_findings()
         union all select * from weir_private.index_findings()
         union all select * from weir_private.grant_findings()
         union all select * from weir_private.lock_findings()
       ) f
$$;

comment on function weir.check_health is
'A row for each thing that needs a look: a stalled sweep or queue, idle triggers, missing quota
indexes, unsafe grants, and blocked processes. Work is stalled once it is `patience` overdue.';



-- Starts from no grants at all, whatever default privileges the installing role has.
do $$ begin perform weir_private.revoke_all_access(); end $$;

insert into weir_private.schema_versions (version) values (1);
