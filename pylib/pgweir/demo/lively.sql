select weir.configure_money('default', 'USD', 2);

select weir.define_plan('{
  "name": "free", "allowances": {"default": {"amount": "10.00", "currency": "USD"}},
  "rates": {"requests": {"max_hits": 20, "per": "1 hour"}}, "values": {"seats": 1}
}');

select weir.define_plan('{
  "name": "team",
  "allowances": {"default": {"amount": "150.00", "overage_max": "50.00", "currency": "USD"}},
  "rates": {"requests": {"max_hits": 60, "per": "1 minute", "each": "key:"}},
  "slots": {"streams": {"max": 4}}, "values": {"seats": 10}
}');

select weir.define_plan('{
  "name": "scale",
  "allowances": {"default": {
    "amount": "600.00", "rollover_max": "100.00", "overage_max": "500.00", "currency": "USD"}},
  "budgets": [{"each": "key:", "max": "25.00", "every": "1 day", "currency": "USD"}],
  "rates": {"tokens": {"max_hits": 400000, "per": "1 day"}},
  "slots": {"streams": {"max": 16}}, "values": {"seats": 50}
}');

create table listings (id integer primary key, seller text not null, status text);

create index on listings (seller) where status = 'live';

select weir.define_lifecycle('{
  "name": "listing", "table": "listings", "key": "id", "column": "status", "initial": "draft",
  "states": {
    "draft": {}, "in_review": {}, "paused": {}, "sold": {"terminal": true},
    "live": {"quotas": [{"name": "per_seller", "max": 5, "scope": ["seller"]}]}
  },
  "transitions": {
    "submit": {"from": ["draft"], "to": "in_review"},
    "approve": {"from": ["in_review"], "to": "live"},
    "reject": {"from": ["in_review"], "to": "draft"},
    "pause": {"from": ["live"], "to": "paused"},
    "resume": {"from": ["paused"], "to": "live"},
    "sell": {"from": ["live"], "to": "sold"}
  }
}');

insert into listings (id, seller)
select n, (array['acme', 'birchwood', 'cobalt', 'driftless', 'ember'])[1 + n % 5]
from generate_series(1, 60) as n;
