-- Counting a scope afresh for each subject of a batch would take quadratic time. So a batch, which
-- holds its scopes' locks throughout, keeps notes on how full each scope is. Any other write that
-- takes such a lock cancels the note. Where no note settles the matter, the scope is counted.
--
-- A stretch is a part of a batch during which no hook or trigger of the user's has run.

-- A lock's note with the highest `step` is in force. Notes are never updated, since each
-- lookup would walk a row's old versions. The batch deletes them, so none is ever committed.
create table weir_private.quota_bounds (
  in_transaction xid8 not null,
  quota_id bigint not null,
  scope_hash bigint not null,
  step bigint generated always as identity,
  scope text collate "C",  -- The scope that was counted, since two scopes can have one hash.
  at_most bigint,          -- The count is no higher, even with the subject that was about to enter.
  at_least bigint,         -- The count is no lower, until the user's code takes a row out.
  spell text collate "C",  -- The stretch in which the note was made.
  constraint quota_bounds_pkey primary key (in_transaction, quota_id, scope_hash, step)
);

-- The note in force for a lock, if a batch of this transaction holds it.
create function weir_private.last_bound(quota_id bigint, scope_hash bigint)
returns weir_private.quota_bounds language plpgsql as $$
declare
  v_transaction xid8 := pg_current_xact_id();
  v_bound weir_private.quota_bounds;
begin
  select * into v_bound from weir_private.quota_bounds b
  where b.in_transaction = v_transaction and b.quota_id = last_bound.quota_id
    and b.scope_hash = last_bound.scope_hash
  order by b.step desc limit 1;
  return v_bound;
end
$$;

-- The present stretch, if the batch is moving this subject. It is null for a call that a hook or a
-- trigger makes during the move of another subject.
-- A caller that forges the setting can only get itself refused, or pass an on_entry quota, as it
-- could with a plain write.
create function weir_private.stretch_of(subject text) returns text
language sql stable
return case
  when current_setting('pgweir.batch_subject', true) = subject
    then current_setting('pgweir.batch_stretch', true)
end;

-- Notes a scope's count, which went no further than `max`. A null `stretch` cancels the note.
create function weir_private.note_use(
  quota_id bigint, scope_hash bigint, scope text default null, stretch text default null,
  max bigint default null, used bigint default null
) returns void language plpgsql as $$
begin
  insert into weir_private.quota_bounds (
    in_transaction, quota_id, scope_hash, scope, at_most, at_least, spell)
  values (
    pg_current_xact_id(), quota_id, scope_hash, scope,
    case when stretch is not null and used < max then used + 1 end,
    case when used >= max then used end, stretch);
end
$$;

-- A figure that decides as the scope's count would, or null if the scope must be counted. If the
-- figure leaves room, the subject is added to the note.
create function weir_private.recall_use(
  quota_id bigint, scope_hash bigint, scope text, stretch text, max bigint,
  holds_plain_writes boolean
) returns bigint language plpgsql as $$
declare
  v_bound weir_private.quota_bounds := weir_private.last_bound(quota_id, scope_hash);
begin
  if stretch is null or v_bound.scope is distinct from scope collate "C" then
    return null;
  elsif v_bound.at_most < max and (holds_plain_writes or v_bound.spell = stretch collate "C") then
    perform weir_private.note_use(quota_id, scope_hash, scope, stretch, max, v_bound.at_most);
    return v_bound.at_most;
  end if;
  return case when v_bound.at_least >= max and v_bound.spell = stretch collate "C" then max end;
end
$$;

-- Drops this transaction's notes: when a batch ends, and when a row may enter without the lock.
create function weir_private.forget_bounds() returns void
language plpgsql as $$
declare
  v_transaction xid8 := pg_current_xact_id();
begin
  delete from weir_private.quota_bounds b where b.in_transaction = v_transaction;
end
$$;
