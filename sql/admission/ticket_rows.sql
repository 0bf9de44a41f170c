-- Reading, locking and writing the row of one ticket. Each gives a null row if there is none.

create function weir_private.read_ticket(ticket_id text) returns weir_private.ticket
language plpgsql stable as $$
declare
  v_ticket weir_private.ticket;
begin
  select * into v_ticket from weir_private.ticket t where t.ticket_id = read_ticket.ticket_id;
  return v_ticket;
end
$$;

-- A lock without a write is enough, since whoever acts on the ticket updates the row. With a
-- `secret`, it passes over a later ticket that has the same id.
create function weir_private.lock_ticket_row(ticket_id text, secret uuid default null)
returns weir_private.ticket language plpgsql as $$
declare
  v_ticket weir_private.ticket;
begin
  select * into v_ticket from weir_private.ticket t
  where t.ticket_id = $1 and ($2 is null or t.secret = $2) for no key update;
  return v_ticket;
end
$$;

create function weir_private.lock_ticket_if_free(ticket_id text) returns weir_private.ticket
language plpgsql as $$
declare
  v_ticket weir_private.ticket;
begin
  select * into v_ticket from weir_private.ticket t
  where t.ticket_id = lock_ticket_if_free.ticket_id for no key update skip locked;
  return v_ticket;
end
$$;

-- Locks and returns the row of a keyed ticket. If there is none, it makes a blank one, without
-- `limits`, for rivals with the same key to wait on.
create function weir_private.lock_ticket_of_key(ticket_id text) returns weir_private.ticket
language plpgsql as $$
declare
  v_secret uuid := gen_random_uuid();
  v_ticket weir_private.ticket;
begin
  insert into weir_private.ticket as t (ticket_id, secret, expires_at, hits, slots)
  values (ticket_id, v_secret, '-infinity', '[]', '[]')
  on conflict on constraint ticket_pkey do update set secret = t.secret
  returning * into v_ticket;
  return v_ticket;
end
$$;

-- Returns false if the id is taken.
create function weir_private.add_ticket(ticket weir_private.ticket) returns boolean
language plpgsql as $$
begin
  insert into weir_private.ticket (
    ticket_id, secret, expires_at, sweep_at, request, holder, hold_id, hits, slots, limits,
    settlement, owner, bucket, spender, reserved, unit, used, costs, is_settled)
  values (
    ticket.ticket_id, ticket.secret, ticket.expires_at, ticket.sweep_at, ticket.request,
    ticket.holder, ticket.hold_id, ticket.hits, ticket.slots, ticket.limits, ticket.settlement,
    ticket.owner, ticket.bucket, ticket.spender, ticket.reserved, ticket.unit, ticket.used,
    ticket.costs, ticket.is_settled)
  on conflict on constraint ticket_pkey do nothing;
  return found;
end
$$;

-- Stores all that can change in a ticket that the caller has locked.
create function weir_private.save_ticket(ticket weir_private.ticket) returns void
language plpgsql as $$
begin
  update weir_private.ticket t
  set expires_at = ticket.expires_at, sweep_at = ticket.sweep_at, hits = ticket.hits,
      slots = ticket.slots, used = ticket.used, costs = ticket.costs,
      is_settled = ticket.is_settled, settlement = ticket.settlement
  where t.ticket_id = ticket.ticket_id;
end
$$;

create function weir_private.delete_ticket(ticket_id text) returns void
language plpgsql as $$
begin
  delete from weir_private.ticket t where t.ticket_id = delete_ticket.ticket_id;
end
$$;
