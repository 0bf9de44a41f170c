-- History and column images stay as they were written. A rollback reads them through the renames
-- that came after them.

create table weir_private.renames (
  lifecycle text collate "C" not null,
  kind text not null,
  old_name text collate "C" not null,
  before_id bigint not null,  -- it concerns the history rows before this one
  new_name text collate "C" not null,
  old_document jsonb,         -- the definition that it replaced, without its renamed_from keys
  primary key (lifecycle, kind, old_name, before_id),
  constraint rename_kind_is_known check (kind in ('state', 'transition', 'column'))
);

-- What a state, transition or column that had this name at this history row is called now.
create function weir_private.present_name(lifecycle text, kind text, name text, history_id bigint)
returns text language plpgsql stable as $$
declare
  v_rename weir_private.renames;
begin
  select * into v_rename from weir_private.renames r
  where r.lifecycle = present_name.lifecycle and r.kind = present_name.kind
    and r.old_name = name collate "C" and r.before_id > history_id
  order by r.before_id limit 1;
  if not found then
    return name;
  end if;
  return weir_private.present_name(lifecycle, kind, v_rename.new_name, v_rename.before_id);
end
$$;

create function weir_private.with_present_names(move weir_private.history)
returns weir_private.history language plpgsql stable as $$
begin
  move.transition :=
    weir_private.present_name(move.lifecycle, 'transition', move.transition, move.history_id);
  move.from_state :=
    weir_private.present_name(move.lifecycle, 'state', move.from_state, move.history_id);
  move.to_state :=
    weir_private.present_name(move.lifecycle, 'state', move.to_state, move.history_id);
  return move;
end
$$;

-- One side of a move's column image, under the columns' present names.
create function weir_private.with_present_columns(move weir_private.history, columns jsonb)
returns jsonb language sql stable as $$
  select coalesce(jsonb_object_agg(
    weir_private.present_name(move.lifecycle, 'column', key, move.history_id), value), '{}')
  from jsonb_each(columns)
$$;
