// Grafana's schema, as the JSON that it describes. `cargo xtask dashboards` appends each dashboard
// as a constant of type `Checked`, and has TypeScript look for wrong, missing and unknown fields.
import type * as grafana from '@grafana/schema/dist/esm/raw/dashboard/x/dashboard_types.gen';
import type { DataQuery } from '@grafana/schema';
import type * as stat from '@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen';
import type * as table from '@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen';
import type * as graph from '@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen';

// JSON has an enum's value where TypeScript wants its member.
type Json<T> = unknown extends T ? T
  : T extends string ? `${T}`
  : T extends object ? { [Key in keyof T]: Json<T[Key]> }
  : T;

// The package has no schema for a Prometheus query, so these are the fields that we use.
type Query = DataQuery & { expr: string; legendFormat?: string; instant?: boolean; format?: 'table' };

// Grafana fills in the options that are left out.
type Panel<Type, Options> = Omit<grafana.Panel, 'type' | 'options' | 'targets'>
  & { type: Type; options?: Partial<Options>; targets: Query[] };

type Panels = Panel<'stat', stat.Options> | Panel<'table', table.Options> | Panel<'timeseries', graph.Options>
  | grafana.RowPanel;
type Checked = Json<Omit<grafana.Dashboard, 'panels'> & { panels: Panels[] }>;

// The check itself fails if it would accept any of these.
const faults: Checked[] = [
  // @ts-expect-error
  { panels: [] },
  // @ts-expect-error
  { schemaVersion: 39, panels: [], titel: '' },
  // @ts-expect-error
  { schemaVersion: 39, panels: [{ type: 'stat', targets: [], gridPos: { x: 0, y: 0, w: 1, h: '1' } }] },
  // @ts-expect-error
  { schemaVersion: 39, panels: [{ type: 'stat', targets: [], options: { colorMode: 'loud' } }] },
  // @ts-expect-error
  { schemaVersion: 39, panels: [{ type: 'table', targets: [], options: { sortBy: [{ name: '' }] } }] },
];
