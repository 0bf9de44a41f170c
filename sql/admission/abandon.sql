-- Taking back an admission whose work never ran.

-- Lets the key of a locked ticket admit again, if the ticket was settled for no credit.
create function weir_private.free_key(id uuid) returns boolean
language plpgsql as $$
begin
  update weir_private.tickets t set ticket_id = weir_private.spare_ticket_id(t.secret)
  where t.ticket_id = id and t.is_settled and t.used = 0;
  return found;
end
$$;

create function weir.free_idempotency_key(ticket text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return weir_private.free_key((weir_private.lock_ticket(ticket)).ticket_id);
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
  v_id uuid := case when idempotency_key is null then weir_private.held_ticket_id(v_holder)
    else weir_private.keyed_ticket_id(
      weir_private.needs_in(request, locking => false), idempotency_key) end;
  v_ticket weir_private.tickets;
begin
  select * into v_ticket from weir_private.tickets t
  where t.ticket_id = v_id and (idempotency_key is null or t.holder = v_holder) and t.used is null
  for no key update skip locked;
  if not found then
    return false;
  end if;
  v_ticket.used := 0;
  v_ticket.costs := array_fill(0, array[jsonb_array_length(v_ticket.hits)]);
  perform weir_private.finish_ticket(v_ticket, null, null, waits => false);
  return weir_private.free_key(v_id);
end
$$;

comment on function weir.abandon_admission is
'For an admission whose answer was lost: gives back all that it took, and frees its idempotency key.
Pass what weir.admit was given. It waits for no lock, and returns false if there is no such ticket,
or not yet, or if its work has reported.';
