-- Taking back an admission whose work never ran.

-- Lets the key of a locked ticket admit again, if the ticket was settled for no credit.
create function weir_private.free_key(ticket weir_private.ticket) returns boolean
language plpgsql as $$
begin
  if not ticket.is_settled or ticket.used <> 0 then
    return false;
  end if;
  perform weir_private.delete_ticket(ticket.ticket_id);
  ticket.ticket_id := weir_private.spare_ticket_id(ticket.secret);
  return weir_private.add_ticket(ticket);
end
$$;

create function weir.free_idempotency_key(ticket text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return weir_private.free_key(weir_private.lock_ticket_of(ticket));
end
$$;

comment on function weir.free_idempotency_key is
'For work that failed: lets the ticket''s idempotency key admit another try. It returns false, and
does nothing, unless the ticket was settled for no credit.';

create function weir.abandon_admission(
  request jsonb, holder text, idempotency_key text default null
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_holder text collate "C" := weir_private.valid_key('holder', holder);
  v_id text collate "C" := case when idempotency_key is null
    then weir_private.held_ticket_id(request #>> '{credits,owner}', v_holder)
    else weir_private.id_of_key(
      weir_private.needs_in(request, locking => false), idempotency_key) end;
  v_ticket weir_private.ticket := weir_private.lock_ticket_if_free(v_id);
begin
  if v_ticket.ticket_id is null or v_ticket.used is not null
    or idempotency_key is not null and v_ticket.holder is distinct from v_holder
  then
    return false;
  end if;
  v_ticket.used := 0;
  v_ticket.costs := array_fill(0, array[jsonb_array_length(v_ticket.hits)]);
  perform weir_private.finish_ticket(v_ticket, null, null, waits => false);
  return weir_private.free_key(weir_private.read_ticket(v_id));
end
$$;

comment on function weir.abandon_admission is
'For an admission whose answer was lost: gives back all that it took, and frees its idempotency key.
Pass what weir.admit was given. It waits for no lock, and returns false if there is no such ticket,
or not yet, or if its work has reported.';
