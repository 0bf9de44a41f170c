-- Makes a table append-only, for its owner too, when a statement trigger runs it BEFORE UPDATE OR
-- DELETE OR TRUNCATE. Only a redaction may update, and only entries and history.
create function weir_private.refuse_rewrite() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_table text := regexp_replace(tg_table_name, '_[0-9]+$', '');  -- a Citus shard has a number
begin
  if tg_op = 'UPDATE' and v_table in ('credit_entries', 'history') then
    perform from weir_private.redacting r where r.in_transaction = pg_current_xact_id();
    if found then
      return null;
    end if;
  end if;
  perform weir_private.fail(
    'WR106', 'append_only', format('%s is append-only: %s is not allowed', v_table, tg_op),
    jsonb_build_object('table', v_table, 'operation', tg_op));
  return null;
end
$$;
