-- Keeps a request in its owner's shard. A ticket, and a plan's window or slot, are each spread by
-- a key of their own, so those keys are given an ending that makes them hash like the owner. It
-- looks at the hash's first six bits, which choose among up to 64 shards of equal size. A key that
-- still lands elsewhere is only slower.

create or replace function weir_node.near(start text, of_owner text) returns text
language plpgsql immutable as $$
declare
  v_hash integer := hashtext(of_owner collate "C");
begin
  return (
    select key from (select start || to_hex(generate_series(4096, 65535))) tried (key)
    where v_hash is not null and (hashtext(key collate "C") # v_hash) >> 26 = 0 limit 1);
end
$$;

-- A key that ends with a hash, for its length, does not show its owner and is left as it is.
create or replace function weir_node.near_planned_key(plain text) returns text
language plpgsql immutable as $$
begin
  if starts_with(plain, 'weir:plan:') and right(plain, 1) = '}' then
    return weir_node.near(plain || '#', (substr(plain, strpos(plain, ':{') + 1)::text[])[1]);
  end if;
  return plain;
exception when invalid_text_representation then  -- a key of the user's that only looks like one
  return plain;
end
$$;

create or replace function weir_private.planned_key(name text, owner text, spender text[])
returns text language plpgsql stable as $$
declare
  v_plain text := weir_node.plain_planned_key(name, owner, spender);
begin
  return coalesce(
    case when right(v_plain, 1) = '}' then weir_node.near(v_plain || '#', owner) end, v_plain);
end
$$;

create or replace function weir_private.held_ticket_id(of_owner text, holder text) returns text
language plpgsql as $$
declare
  v_plain text := weir_node.plain_held_ticket_id(of_owner, holder);
begin
  return coalesce(weir_node.near(left(v_plain, 28), of_owner), v_plain);
end
$$;

-- Gives the stored keys of plans their endings, while the tables are local, or takes those away.
create or replace function weir_node.rename_planned_keys(to_near boolean) returns void
language plpgsql as $$
declare
  v_new text := case when to_near then 'weir_node.near_planned_key(key)'
    else $new$case when key like 'weir:plan:%}#____' then left(key, -5) else key end$new$ end;
  v_name text;
begin
  foreach v_name in array '{rate_buckets, lease_keys, lease_holders}'::text[] loop
    execute format('update weir_private.%1$I set key = %2$s where key <> %2$s', v_name, v_new);
  end loop;
  foreach v_name in array '{hits, slots}'::text[] loop
    execute format(
      'update weir_private.ticket set %1$I = ('
      '  select jsonb_agg(item || jsonb_build_object(''key'', %2$s) order by place)'
      '  from jsonb_array_elements(%1$I) with ordinality items (item, place),'
      '       jsonb_to_record(item) fields (key text)) '
      'where %1$I::text like ''%%weir:plan:%%''', v_name, v_new);
  end loop;
end
$$;
