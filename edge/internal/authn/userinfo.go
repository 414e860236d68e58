package authn

import (
	"github.com/tidwall/gjson"
	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/metarelay/metarelay/internal/satoken"
)

// maxUserInfo bounds what is kept of one user's groups and extras, in bytes.
const maxUserInfo = 8 << 10

// UserInfo returns a principal as the apiserver describes it, and whether that is all of it. A review tells
// the node only a name. The rest is in a service account's token, and for others in what Remember has heard.
func (a *Authenticator) UserInfo(credential Credential, p *Principal) (info authenticationv1.UserInfo, whole bool) {
	if credential.AsNode {
		return authenticationv1.UserInfo{Username: p.User, Groups: []string{user.NodesGroup, user.AllAuthenticated}}, true
	}
	if p.ServiceAccount {
		return accountInfo(satoken.Read(credential.Token)), true
	}
	if c, _ := a.callers.get(a.Key(credential)); c.Info != nil {
		return *c.Info.DeepCopy(), true
	}
	return authenticationv1.UserInfo{Username: p.User, Groups: []string{user.AllAuthenticated}}, false
}

// Remember keeps the apiserver's description of a known credential's user.
func (a *Authenticator) Remember(credential Credential, p *Principal, info *authenticationv1.UserInfo) {
	if !credential.AsNode && !p.ServiceAccount && info.Size() <= maxUserInfo {
		a.callers.inform(a.Key(credential), info)
	}
}

func accountInfo(claims *satoken.Claims) authenticationv1.UserInfo {
	account := serviceaccount.ServiceAccountInfo{
		Namespace: claims.Namespace, Name: claims.Bound[0].Name, UID: claims.Bound[0].UID,
		NodeName: claims.Node, NodeUID: gjson.Get(claims.Payload, `kubernetes\.io.node.uid`).Str,
	}
	if id := gjson.Get(claims.Payload, "jti").Str; id != "" {
		account.CredentialID = "JTI=" + id
	}
	if pod := claims.Pod(); pod != nil {
		account.PodName, account.PodUID = pod.Name, pod.UID
	}
	described := account.UserInfo()
	info := authenticationv1.UserInfo{
		Username: described.GetName(), UID: described.GetUID(), Groups: append(described.GetGroups(), user.AllAuthenticated),
		Extra: map[string]authenticationv1.ExtraValue{},
	}
	for key, values := range described.GetExtra() {
		info.Extra[key] = values
	}
	return info
}
