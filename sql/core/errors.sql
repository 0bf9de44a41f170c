-- Every error of ours goes through here: a sentence for people as MESSAGE, and for programs a JSON
-- DETAIL with `code` and the figures.
create function weir_private.fail(state text, code text, message text, figures jsonb default '{}')
returns void language plpgsql as $$
begin
  raise exception using
    errcode = state, message = message, detail = figures || jsonb_build_object('code', code);
end
$$;

-- Raises 22023 with a code of its own.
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

-- When waiting will have lifted all of them; null if it cannot.
create function weir_private.lifted_at(denials jsonb) returns timestamptz
language sql stable as $$
  select max((d ->> 'retry_at')::timestamptz) from jsonb_array_elements(denials) d
  having bool_and(d ? 'retry_at')
$$;
