-- The tables that defining, restoring or granting writes to. Only replication fires these triggers.
do $$
declare
  v_table text;
begin
  foreach v_table in array array[
    'settings', 'lifecycles', 'states', 'transitions', 'accessor_branches', 'bound_columns',
    'sweep_progress', 'receipt_secret', 'credit_books'
  ] loop
    execute format(
      'create trigger make_way_for_copy before insert on weir_private.%1$I '
      'for each statement execute function weir_private.make_way_for_copy(); '
      'alter table weir_private.%1$I enable replica trigger make_way_for_copy', v_table);
  end loop;
end
$$;
