-- Closing the books. Entries never change, and none is written for an earlier time than it was read
-- under. So closing has only to keep refunds and late usage out of the reports before `until`, to
-- outwait the writes in progress, and to store what is due.

-- Fails a snapshot that is older than the last closing.
create function weir_private.lock_books() returns void
language plpgsql as $$
begin
  perform from weir_private.credit_books for key share;
end
$$;

-- For a caller who has an owner's lock, and whom a closing will therefore wait for.
create function weir_private.closed_until() returns timestamptz
language plpgsql as $$
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    perform weir_private.lock_books();
  end if;
  return (select max(b.closed_until) from weir_private.credit_books b);
end
$$;

create function weir_private.begin_closing(until timestamptz) returns void
language plpgsql as $$
declare
  v_closed_until timestamptz := weir_private.closed_until();
begin
  if until > weir_private.now() then
    perform weir_private.bad_argument(
      'invalid_instant', format('until (%s) must be in the past', weir_private.utc_text(until)),
      '{"argument": "until"}');
  elsif until < v_closed_until then
    perform weir_private.bad_argument(
      'books_closed',
      format('a closing until %s has been made or begun already',
             weir_private.utc_text(v_closed_until)),
      jsonb_build_object('closed_until', weir_private.utc_text(v_closed_until)));
  end if;
  update weir_private.credit_books set closed_until = until;
  if not found then
    insert into weir_private.credit_books (closed_until) values (until);
  end if;
  insert into weir_private.closings (until, closed_by) values (until, session_user);
end
$$;

-- Waits for the transactions that are writing to the ledger now, without making any wait for it.
-- An owner that one of them has just created could not be found, and locked, any other way.
create function weir_private.outwait_writers() returns void
language plpgsql as $$
declare
  v_turns numeric := extract(epoch from coalesce(
    nullif(current_setting('lock_timeout'), '0'), '1 minute')::interval) * 50;
  v_writers text[];
  v_pid integer;
begin
  loop
    select array_agg(l.virtualtransaction), min(l.pid) into v_writers, v_pid from pg_locks l
    where l.relation = 'weir_private.credit_owners'::regclass and l.mode = 'RowExclusiveLock'
      and l.database = (select d.oid from pg_database d where d.datname = current_database())
      and l.pid is distinct from pg_backend_pid()
      and (v_writers is null or l.virtualtransaction = any (v_writers));
    exit when v_writers is null;
    v_turns := v_turns - 1;
    if v_turns < 0 then
      perform weir_private.fail('55P03', 'lock_timeout', format(
        'process %s has a transaction open that wrote to the ledger; close the books again once '
        'it has ended', v_pid), jsonb_build_object('process', v_pid));
    end if;
    perform pg_sleep(0.02);
  end loop;
end
$$;

-- Stores what is due for a few owners after this one, and returns the last; null if there is none.
-- It waits for an owner only while it holds no other.
create function weir_private.close_owners(after_owner text) returns text
language plpgsql as $$
declare
  v_owner text collate "C";
  v_last text;
begin
  foreach v_owner in array array(
    select o.owner from weir_private.credit_owners o where o.owner > after_owner
    order by o.owner limit 20
  ) loop
    exit when v_last is not null and not weir_private.lock_owner_if_free(v_owner);
    perform weir_private.open_account(v_owner, 'default' collate "C", ids => 0);
    v_last := v_owner;
  end loop;
  return v_last;
end
$$;

create function weir.close_books_step(until timestamptz) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_closing weir_private.closings;
begin
  perform weir_private.valid_instant('until', until),
          weir_private.require_read_committed('closing the books');
  lock table weir_private.closings in exclusive mode;
  select * into v_closing from weir_private.closings c where c.until = close_books_step.until;
  if not found then
    perform weir_private.begin_closing(until);
    return true;
  elsif v_closing.finished_at is not null then
    return false;
  elsif v_closing.after_owner is null then
    perform weir_private.outwait_writers();
  end if;

  v_closing.after_owner :=
    weir_private.close_owners(coalesce(v_closing.after_owner, '') collate "C");
  v_closing.finished_at := case when v_closing.after_owner is null then weir_private.now() end;
  update weir_private.closings c
  set after_owner = v_closing.after_owner, finished_at = v_closing.finished_at
  where c.until = v_closing.until;
  return v_closing.finished_at is null;
end
$$;

comment on function weir.close_books_step is
'One short step of weir.close_books. Returns false once the books are closed. Give each step a
transaction of its own.';

-- A procedure that commits can be neither a definer nor have a SET clause.
create procedure weir.close_books(until timestamptz)
language plpgsql as $$
begin
  loop
    commit;
    set transaction isolation level read committed;
    exit when not weir.close_books_step(until);
  end loop;
end
$$;

comment on procedure weir.close_books is
'Stores all that was due before `until`, a few owners at a time. From then on no entry or report
before `until` changes. `until` must be in the past, and cannot go back. CALL it outside a
transaction; if it is interrupted, the same call goes on from where it was.';

create view weir.closings as
select until, closed_by, finished_at from weir_private.closings;

comment on view weir.closings is
'Each closing of the books. `finished_at` is null while it is under way.';
